"""The PV Access transport's error messages. No socket is opened."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

pva_transport = pytest.importorskip("beamtwin.agent.pv.pva_transport", reason="needs the pva extra")


@pytest.mark.parametrize(("error_text", "expected_message"), [("denied", "SP: denied"), ("", "SP: RemoteError")])
def test_failed_put_reports_error_text_or_else_error_type(error_text, expected_message, monkeypatch):
    context = Mock(put=AsyncMock(side_effect=pva_transport.RemoteError(error_text)))
    monkeypatch.setattr(pva_transport, "Context", Mock(return_value=context))
    transport = pva_transport.PVATransport()
    transport.monitor_pv("SP", Mock())
    _, on_update, _ = context.monitor.call_args.args
    asyncio.run(on_update({"value": 1.0}))
    assert asyncio.run(transport.write_pv("SP", 2.0, wait=True, timeout=2.0)) == expected_message
