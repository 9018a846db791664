// The proposal panel: state, expected improvements, knob table, Pareto options and command buttons.

import {
  CLICK_LOCKOUT_MS, addSign, bindCheckbox, createCell, createElement, createNameCell, createReadout, createUnitsCell,
  formatInput, formatNumber, formatOutput, getElement, sendCommand, setText,
} from "./components.js";
import { getReading, getValue, subscribe } from "./connection.js";
import { ACCENT_COLOR, createPlot, formatLabel } from "./plots.js";

const MAX_VISIBLE_KNOBS = 12;
const PARETO_REDRAW_MS = 200;
const ACTIVE_STATES = ["READY", "APPLYING"];
const INACTIVE_STATE_MESSAGES = {
  IDLE: "No proposal is open.",
  SEARCHING: "Searching for better settings…",
  NO_GAIN: "No improvement was found; see Events for the reason.",
  APPLIED: "The settings were applied and read back.",
  REJECTED: "The proposal was rejected.",
  EXPIRED: "The proposal has expired; see Events for the reason.",
  ABORTED: "The ramp was stopped; see Events for the reason.",
  FAILED: "The proposal failed; see Events for the reason.",
};

/** Build the proposal panel from the machine's layout, and bind its controls. */
export function initProposalPanel({ pvs, inputs, outputs, advisory: isAdvisory, mostMoves: maxMoves }) {
  const objectives = outputs.filter((output) => output.goal);
  const getState = () => getValue(pvs.state);
  const isBusy = () => !getState() || ["SEARCHING", "APPLYING"].includes(getState());
  subscribe([pvs.state, pvs.id, pvs.kind, pvs.moves, pvs.done], () => {
    const state = getState();
    setText(getElement("id"), String(getValue(pvs.id) || ""));
    setText(getElement("state"), state?.replace("_", " ") ?? "no link", `badge ${state}`);
    setText(getElement("kind"), ACTIVE_STATES.includes(state) ? formatKind(pvs) : "");
    setText(getElement("last-column"), getLastColumnHeading(pvs));
    getElement("reject").disabled = !["READY", "SEARCHING"].includes(state);
    for (const id of ["run", "propose"]) getElement(id).disabled = isBusy() || !objectives.length;
  });
  const objectivePvs = objectives.flatMap((output) => [
    output.predicted, output.expected, output.gain, output.gainLow, output.gainHigh,
  ]);
  subscribe([pvs.state, pvs.done, ...objectivePvs], () => {
    renderImprovements(getState(), objectives, getValue(pvs.done) > 0);
  });
  initKnobTable(inputs.filter((input) => input.proposed), pvs);
  getElement("gains").style.setProperty("--objectives", objectives.length);
  if (objectives.length > 1) initOptions(pvs, objectives);

  bindIdButton(getElement("accept"), pvs.accept, [pvs.id, pvs.state], () => getState() === "READY", "Accept proposal");
  bindIdButton(getElement("undo"), pvs.undo, [pvs.undoId, pvs.state], () => !isBusy(), "Undo");
  getElement("reject").onclick = () => sendCommand(pvs.reject, 1);
  getElement("propose").onclick = () => sendCommand(pvs.propose, 1);
  getElement("run").onclick = () => sendCommand(pvs.run, maxMoves);
  getElement("restore-form").onsubmit = (event) => {
    event.preventDefault();
    sendCommand(pvs.restore, getElement("restore").valueAsNumber);
  };
  bindCheckbox(getElement("auto"), pvs.auto);
  for (const id of ["accept", "reject", "undo", "restore-form"]) getElement(id).hidden = isAdvisory;
  getElement("run").hidden = isAdvisory || !maxMoves;
}

/** Bind `button` to put the ID that it displays, the value of `idPv`, to `commandPv`. A new ID starts a lockout. */
function bindIdButton(button, commandPv, [idPv, statePv], isAllowed, label) {
  let displayedId;
  let lockoutTimer;
  let isLockedOut = false;

  function updateButton() {
    const id = getValue(idPv);
    if (id !== displayedId) {
      displayedId = id;
      isLockedOut = true;
      clearTimeout(lockoutTimer);
      lockoutTimer = setTimeout(() => {
        isLockedOut = false;
        updateButton();
      }, CLICK_LOCKOUT_MS);
    }
    const isAvailable = Boolean(id) && isAllowed();
    button.disabled = isLockedOut || !isAvailable;
    setText(button, isAvailable ? `${label} ${id}${isLockedOut ? " …" : ""}` : label);
  }

  subscribe([idPv, statePv], updateButton);
  button.onclick = () => sendCommand(commandPv, displayedId);
}

const isRun = (pvs) => getValue(pvs.kind) === "RUN";

/** Return whether the proposal is known to leave `knob` unchanged: its travel bounds are valid and equal. */
const isUnchanged = (knob) => getValue(knob.low) !== undefined && getValue(knob.low) === getValue(knob.high);

/** Return the value of `pv` formatted by `format`, or "INVALID" if it is invalid or disconnected. */
const formatPv = (pv, format) => (getValue(pv) === undefined ? "INVALID" : format(getValue(pv)));

function getLastColumnHeading(pvs) {
  if (getValue(pvs.state) !== "READY") return "Last move";
  return isRun(pvs) ? "Run's box" : "Share of gain";
}

const KIND_LABELS = {
  PROBE: "A probe: an exploratory move",
  OVERRIDE: "An override: it is predicted to violate a constraint",
};

function formatKind(pvs) {
  if (!isRun(pvs)) return KIND_LABELS[getValue(pvs.kind)] ?? "";
  const progress = getValue(pvs.state) === "READY" ? "the first is shown" : `${getValue(pvs.done)} made`;
  return `A run of up to ${getValue(pvs.moves)} moves; ${progress}`;
}

function renderImprovements(state, objectives, isRunInProgress) {
  const isActive = ACTIVE_STATES.includes(state);
  const lines = isActive
    ? objectives.map((output) => createImprovementLine(output, isRunInProgress))
    : [createElement("p", {}, INACTIVE_STATE_MESSAGES[state] ?? "")];
  const container = getElement("gains");
  if (container.textContent !== lines.map((line) => line.textContent).join("")) container.replaceChildren(...lines);
  container.className = isActive ? "open" : "";
}

/** Return the line for `output`. A run in progress omits the expected improvement, which was for its first move. */
function createImprovementLine(output, isRunInProgress) {
  const formatValue = (value) => formatOutput(output, value);
  const createLine = (valueText, ...children) =>
    createElement("p", {}, `${output.name}  `, createElement("b", {}, valueText), ` ${output.units}`, ...children);
  if (isRunInProgress) return createLine(formatPv(output.predicted, formatValue));
  let improvementText = "";
  if (getValue(output.gain) !== undefined) {
    const improvementPvs = [output.gain, output.gainLow, output.gainHigh];
    const [mean, low, high] = improvementPvs.map((pv) => formatPv(pv, (value) => formatNumber(value, 3)));
    const isUnknown = [output.gainLow, output.gainHigh].every((pv) => getValue(pv) === undefined);
    const intervalText = isUnknown ? "uncertainty unknown" : `95 %: ${low} to ${high}`;
    improvementText = `Expected gain ${mean} (${intervalText})`;
  }
  const changeText = `${formatPv(output.predicted, formatValue)} → ${formatPv(output.expected, formatValue)}`;
  return createLine(changeText, createElement("span", { className: "faint" }, improvementText));
}

/** Build the rows of `knobs`. With more than MAX_VISIBLE_KNOBS, those that the proposal moves are sorted first. */
function initKnobTable(knobs, pvs) {
  const entries = knobs.map((knob) => ({ knob, row: createKnobRow(knob, pvs) }));
  const getRank = (knob) => (knobs.length > MAX_VISIBLE_KNOBS && isUnchanged(knob) ? 1 : 0);
  subscribe([pvs.id], () => {
    const sortedEntries = entries.toSorted((a, b) => getRank(a.knob) - getRank(b.knob));
    getElement("knobs").append(...sortedEntries.map(({ row }) => row));
  });
}

function createKnobRow(knob, pvs) {
  const formatValue = (value) => formatInput(knob, value);
  const arrowCell = createCell();
  const proposedCell = createCell();
  const changeCell = createCell();
  const detailCell = createCell();
  subscribe([knob.present, knob.proposed, knob.share, knob.result, knob.low, knob.high, pvs.state, pvs.kind], () => {
    const state = getValue(pvs.state);
    const target = ACTIVE_STATES.includes(state) ? getValue(knob.proposed) : undefined;
    const contribution = getValue(knob.share);
    const isMoved = target !== undefined && !isUnchanged(knob);
    const change = target - getValue(knob.present);
    setText(arrowCell, isMoved ? "→" : "");
    setText(proposedCell, target === undefined ? "" : formatValue(target), isMoved ? "key" : "faint");
    setText(changeCell, isMoved && !Number.isNaN(change) ? addSign(formatValue(change)) : "");
    if (state !== "READY") {
      renderKnobResult(detailCell, getValue(knob.result) ?? "UNCHANGED");
    } else if (isRun(pvs)) {
      const boundsText = `${formatPv(knob.low, formatValue)} … ${formatPv(knob.high, formatValue)}`;
      setText(detailCell, isMoved ? boundsText : "", "faint");
    } else {
      setText(detailCell, isMoved && contribution ? `${Math.round(100 * contribution)} %` : "", "share");
      detailCell.style.setProperty("--share", `${100 * (contribution ?? 0)}%`);
    }
  });
  const lockCheckbox = createElement("input", { type: "checkbox", ariaLabel: `Lock ${knob.name}` });
  bindCheckbox(lockCheckbox, knob.lock, 1);
  return createElement(
    "tr",
    {},
    createNameCell(knob),
    createCell(createReadout(knob.present, formatValue)),
    arrowCell,
    proposedCell,
    createUnitsCell(knob),
    changeCell,
    detailCell,
    createElement("td", { className: "operating" }, lockCheckbox),
  );
}

function renderKnobResult(cell, result) {
  if (["FAILED", "RUNNING_ON", "STOPPED"].includes(result)) setText(cell, `⚠ ${result}`, "warn");
  else setText(cell, result === "UNCHANGED" ? "" : result.toLowerCase(), "faint");
}

/** Build a button for each Pareto option, and a plot of the options in the first two `objectives`. */
function initOptions(pvs, objectives) {
  const getOptionValues = (output) => getReading(output.options)?.value ?? [];
  const isSelected = (index) => index + 1 === getValue(pvs.option);

  function buildParetoFigure() {
    const [x, y] = objectives.map(getOptionValues);
    const trace = {
      x,
      y,
      text: x.map((_, index) => String(index + 1)),
      textposition: "middle right",
      cliponaxis: false,
      mode: "markers+text",
      marker: { color: ACCENT_COLOR, size: x.map((_, index) => (isSelected(index) ? 13 : 6)) },
    };
    const axes = objectives.map((output) => ({ title: { text: formatLabel(output), standoff: 2 }, nticks: 4 }));
    return { traces: [trace], xAxis: axes[0], yAxis: axes[1] };
  }

  function createOptionButton(index) {
    const summary = objectives
      .map((output) => `${output.name} ${formatNumber(getOptionValues(output)[index] ?? NaN)}`)
      .join(", ");
    const onclick = () => sendCommand(pvs.choose, index + 1);
    const properties = { ariaPressed: isSelected(index), disabled: isSelected(index), title: summary, onclick };
    return createElement("button", properties, `Option ${index + 1}: ${summary}`);
  }

  const requestRedraw = createPlot(getElement("pareto"), buildParetoFigure, PARETO_REDRAW_MS, PARETO_REDRAW_MS);
  subscribe([pvs.state, pvs.option, ...objectives.map((output) => output.options)], () => {
    const optionCount = getValue(pvs.state) === "READY" ? getOptionValues(objectives[0]).length : 0;
    const buttons = Array.from({ length: optionCount }, (_, index) => createOptionButton(index));
    getElement("options").hidden = optionCount < 2;
    getElement("option-list").replaceChildren(...buttons);
    requestRedraw();
  });
}
