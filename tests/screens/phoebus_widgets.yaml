# What Phoebus reads from a .bob file, noted from its source (ControlSystemStudio/phoebus). It skips any other
# property without a word. Each `source` is in app/display/model/src/main/java/org/csstudio/display/builder/model/.
# Listed are the properties that our displays might use. A list of words is an enumeration, which is stored as an
# ordinal; a list with one mapping is an array of such items. `version` is the one that the widget itself writes.
shared:
  box: &box {name: text, x: int, y: int, width: int, height: int}
  visible: &visible {<<: *box, visible: bool, tooltip: text}   # widgets/VisibleWidget.java
  pv: &pv {<<: *visible, pv_name: pv, border_alarm_sensitive: bool}   # widgets/PVWidget.java
  look: &look {font: font, foreground_color: color, background_color: color}
  aligned: &aligned   # properties/HorizontalAlignment.java and VerticalAlignment.java
    horizontal_alignment: [left, center, right]
    vertical_alignment: [top, middle, bottom]
  formatted: &formatted   # FormatOption.java, in core/ui
    format: [default, decimal, exponential, engineering, hex, compact, string]
    precision: int
    show_units: bool
    wrap_words: bool
  axis: &axis {title: text, minimum: float, maximum: float, visible: bool}
  scaled_axis: &scaled_axis {<<: *axis, autoscale: bool, log_scale: bool, show_grid: bool}
  fonts: &fonts {title_font: font, scale_font: font}
  trace: &trace   # widgets/plots/PlotWidgetProperties.java and PlotWidgetTraceType.java
    name: text
    y_pv: pv
    axis: int
    trace_type: [none, line, step, errorbar, line_errorbar, bars]
    color: color
    line_width: int
  plot: &plot {<<: *visible, background_color: color, title: text, show_toolbar: bool, show_legend: bool}

actions:   # as in the example display 05_actions.bob
  open_display: {file: text, target: text, description: text}
  write_pv: {pv_name: pv, value: text, description: text}

widgets:
  display:
    source: DisplayModel.java
    version: 2.0.0
    properties: {<<: *box, background_color: color}
  label:
    source: widgets/LabelWidget.java
    version: 2.0.0
    properties: {<<: [*visible, *look, *aligned], text: text, transparent: bool, wrap_words: bool}
  textupdate:
    source: widgets/TextUpdateWidget.java
    version: 2.0.0
    properties: {<<: [*pv, *look, *aligned, *formatted], transparent: bool, interactive: bool}
  textentry:
    source: widgets/TextEntryWidget.java
    version: 3.0.0
    # Never `multi_line`: such a field also puts its text when it loses the focus.
    properties: {<<: [*pv, *look, *formatted], enabled: bool}
  action_button:
    source: widgets/ActionButtonWidget.java
    version: 3.0.0
    properties: {<<: [*pv, *look], text: text, actions: actions, confirm_dialog: bool, confirm_message: text}
  checkbox:
    source: widgets/CheckBoxWidget.java
    version: 2.0.0
    properties: {<<: *pv, label: text, bit: int, font: font, foreground_color: color}
  multi_state_led:
    source: widgets/MultiStateLEDWidget.java
    version: 2.0.0
    properties:
      <<: *pv
      states: [{state: {value: int, label: text, color: color}}]
      fallback_label: text
      fallback_color: color
      font: font
      square: bool
  scaledslider:
    source: widgets/ScaledSliderWidget.java
    version: 2.0.0
    properties:
      <<: [*pv, *look]
      minimum: float
      maximum: float
      increment: float
      limits_from_pv: bool
      show_scale: bool
      show_lolo: bool
      show_low: bool
      show_high: bool
      show_hihi: bool
  tabs:
    source: widgets/TabsWidget.java
    version: 2.0.0
    properties:
      <<: *visible
      font: font
      background_color: color
      tab_height: int
      tabs: [{tab: {name: text, children: widgets}}]
  stripchart:
    source: widgets/plots/StripchartWidget.java
    version: 2.1.0   # with 2.0.0, `start` is overwritten from `time_range`
    properties:
      <<: [*plot, *fonts]
      label_font: font
      start: text
      y_axes: [{y_axis: *scaled_axis}]
      traces: [{trace: *trace}]
  xyplot:
    source: widgets/plots/XYPlotWidget.java
    version: 3.0.0
    properties:
      <<: *plot
      x_axis: {<<: [*scaled_axis, *fonts]}
      y_axes: [{y_axis: {<<: [*scaled_axis, *fonts]}}]
      traces: [{trace: {<<: *trace, x_pv: pv}}]
  image:
    source: widgets/plots/ImageWidget.java
    version: 2.0.0
    properties:
      <<: *pv
      background_color: color
      color_bar: {visible: bool, bar_size: int, scale_font: font}
      x_axis: {<<: [*axis, *fonts]}
      y_axis: {<<: [*axis, *fonts]}
      data_width: int
      data_height: int
      autoscale: bool
