# Prometheus alert rules, for a scrape job named "beamtwin". Check edits with `promtool check rules`.
groups:
  - name: beamtwin
    rules:
      - alert: BeamtwinDown
        expr: up{job="beamtwin"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The agent at {{ $labels.instance }} does not answer."}
      - alert: BeamtwinPartFailed
        expr: beamtwin_part_ok == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The {{ $labels.part }} has failed."}
      - alert: BeamtwinPVDisconnected
        expr: beamtwin_pv_connected == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pv }} is disconnected."}
      - alert: BeamtwinSuspect
        expr: beamtwin_trust{state="SUSPECT"} == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "A signal or the prediction cannot be believed; the MESSAGE PV says why."}
      - alert: BeamtwinNotTrusted
        expr: beamtwin_trust{state!~"OK|SUSPECT"} == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "TRUST has been {{ $labels.state }} for 10 minutes."}
      - alert: BeamtwinProposalFailed
        expr: increase(beamtwin_proposals_total{outcome="FAILED"}[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "A proposal failed; `beamtwin history` says why."}
      - alert: BeamtwinSlow
        expr: histogram_quantile(0.99, rate(beamtwin_prediction_seconds_bucket[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One prediction in a hundred takes over 10 ms."}
