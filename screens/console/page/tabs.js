// The tabbed panels at the lower left. A tab is omitted if the config has no content for it.

import {
  createCell, createElement, createNameCell, createReadout, createTable, createUnitsCell, formatNumber, getElement,
  sendCommand,
} from "./components.js";
import { getValue, subscribe } from "./connection.js";
import { createImagesPanel } from "./images.js";
import { ACCENT_COLOR, TEXT_COLOR, createPlot, escapeHtml } from "./plots.js";
import { createWhatIfPanel } from "./whatif.js";

const MAX_TICK_LABELS = 12; // more output names on an axis would overlap, and be slow to lay out

/** Build the tabs and their panels from the machine's `layout`, and select the first. */
export function initTabs(layout) {
  const tabs = [
    { title: "Along the line", panel: createBeamlinePanel(layout) },
    { title: "Images", panel: createImagesPanel(layout) },
    { title: "What-if", panel: createWhatIfPanel(layout) },
    { title: "Calibration", panel: createCalibrationPanel(layout) },
  ].filter(({ panel }) => panel);
  const buttons = tabs.map(({ title }, index) =>
    createElement("button", { role: "tab", onclick: () => selectTab(index) }, title),
  );

  function selectTab(selectedIndex) {
    tabs.forEach(({ panel }, index) => {
      panel.hidden = index !== selectedIndex;
      buttons[index].ariaSelected = index === selectedIndex;
    });
  }

  getElement("tabs").append(...buttons);
  getElement("panel").append(...tabs.map(({ panel }) => panel));
  selectTab(0);
}

/** Return a panel with a plot for each group of `outputs` that have positions and the same units, or null. */
function createBeamlinePanel({ outputs, pvs }) {
  const sortedOutputs = outputs.filter((output) => output.position !== null).sort((a, b) => a.position - b.position);
  const groups = [...new Set(sortedOutputs.map((output) => output.units))]
    .map((units) => sortedOutputs.filter((output) => output.units === units))
    .filter((group) => group.length > 1);
  if (!groups.length) return null;
  return createElement("div", { className: "plots" }, ...groups.map((group) => createBeamlinePlot(group, pvs)));
}

function createBeamlinePlot(outputs, pvs) {
  const element = createElement("div");
  const x = outputs.map((output) => output.position);
  const getValues = (key) => outputs.map((output) => getValue(output[key]) ?? null);
  const requestRedraw = createPlot(element, () => {
    const halfWidths = getValues("predictedSigma").map((sigma) => 1.96 * sigma);
    const errorBars = { array: halfWidths, color: ACCENT_COLOR, thickness: 1 };
    const traces = [
      { x, y: getValues("predicted"), error_y: errorBars, mode: "lines", line: { color: ACCENT_COLOR, width: 2 } },
      { x, y: getValues("measured"), mode: "markers", marker: { color: TEXT_COLOR, size: 7 } },
    ];
    const hasProposal = getValue(pvs.state) === "READY";
    if (hasProposal) {
      const line = { color: ACCENT_COLOR, width: 1.5, dash: "dot" };
      traces.push({ x, y: getValues("expected"), mode: "lines", line });
    }
    const ticktext = outputs.map((output) => `${escapeHtml(output.name)}<br>${output.position} m`);
    const units = escapeHtml(outputs[0].units);
    return {
      traces,
      title: `Predicted (line) and measured (dots)${hasProposal ? ", and as proposed (dotted)" : ""}`,
      xAxis: outputs.length > MAX_TICK_LABELS ? { ticksuffix: " m" } : { tickvals: x, ticktext, automargin: true },
      yAxis: { ticksuffix: ` ${units}`, ...(units === "%" ? { range: [0, 105] } : {}) },
    };
  });
  const outputPvs = outputs.flatMap((output) => [output.predicted, output.measured, output.expected]);
  subscribe([pvs.state, ...outputPvs], requestRedraw);
  return element;
}

/** Return a panel with the fitted gain and offset of `inputs`, or null if none is calibrated. */
function createCalibrationPanel({ inputs, pvs }) {
  const calibratedInputs = inputs.filter((input) => input.gain);
  if (!calibratedInputs.length) return null;
  const createValueCell = (pv, format) => createCell(createReadout(pv, format, "–"));
  const rows = calibratedInputs.map((input) => [
    createNameCell(input),
    createValueCell(input.gain, (value) => value.toFixed(3)),
    createValueCell(input.gainSigma, (value) => `± ${value.toFixed(3)}`),
    createValueCell(input.offset, (value) => formatNumber(value, 3)),
    createValueCell(input.offsetSigma, (value) => `± ${formatNumber(value, 2)}`),
    createUnitsCell(input),
  ]);
  const confirmReset = () => {
    if (confirm("Reset the calibration of the current context?")) sendCommand(pvs.reset, 1);
  };
  const resetButton = createElement("button", { className: "operating last", onclick: confirmReset }, "Reset");
  const countReadout = createReadout(pvs.visits, (count) => `Settings visited: ${count}.`);
  const statusLine = createElement("p", {}, createReadout(pvs.calMessage), " ", countReadout);
  const header = createElement("div", { className: "heading" }, statusLine, resetButton);
  const headings = ["The beam feels", "Gain × input", "", "+ Offset", "", ""];
  return createElement("div", { className: "stack" }, header, createTable(headings, rows));
}
