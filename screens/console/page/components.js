// DOM helpers, number formatting and PV-bound controls. All text is inserted as text nodes, never as HTML.

import { getReading, getValue, isValid, putValue, subscribe } from "./connection.js";

// A control ignores clicks for this long after a change, since they may have been meant for its previous state.
export const CLICK_LOCKOUT_MS = 2000;

export const getElement = (id) => document.getElementById(id);

/** Return a new `tag` element with `properties` and `children`. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Set the `text` and `className` of `element`, writing to the DOM only if they differ. */
export function setText(element, text, className = element.className) {
  if (element.textContent !== text) element.textContent = text;
  if (element.className !== className) element.className = className;
}

export const createCell = (...children) => createElement("td", {}, ...children);
export const createUnitsCell = (variable) => createElement("td", { className: "units" }, variable.units);

/** Return a cell with `content`, and the name and description of `variable` as its tooltip. */
export function createNameCell(variable, content = variable.name) {
  const title = `${variable.name} ${variable.description}`.trim();
  return createElement("td", { className: "name", title }, content);
}

/** Return a scrollable table with `headings` and `rows`, each a list of cells. */
export function createTable(headings, rows) {
  const headingCells = headings.map((heading) => createElement("th", {}, heading));
  const head = createElement("thead", {}, createElement("tr", {}, ...headingCells));
  const body = createElement("tbody", {}, ...rows.map((cells) => createElement("tr", {}, ...cells)));
  return createElement("div", { className: "scrolls" }, createElement("table", {}, head, body));
}

/** Format `value` with `digitCount` significant digits. */
export function formatNumber(value, digitCount = 4) {
  const magnitude = Math.abs(value);
  if (magnitude >= 1e3 && magnitude < 1e7) {
    return value.toFixed(Math.max(0, digitCount - 1 - Math.floor(Math.log10(magnitude))));
  }
  const isExponential = magnitude !== 0 && (magnitude < 1e-4 || magnitude >= 1e7);
  return isExponential ? value.toExponential(digitCount - 1) : value.toPrecision(digitCount);
}

/** Format `value` with 4 significant digits, or up to 10 if the sigma of `output` is small, as for an RF frequency. */
export function formatOutput(output, value) {
  const digitCount = Math.ceil(Math.log10(Math.abs(value) / getValue(output.predictedSigma)));
  return formatNumber(value, Number.isFinite(digitCount) ? Math.min(Math.max(digitCount, 4), 10) : 4);
}

/** Format `value` with the decimals of `input`, without a negative zero. */
export function formatInput(input, value) {
  return input.decimals > 7 ? value.toExponential(4) : value.toFixed(input.decimals).replace(/^-([0.]+)$/, "$1");
}

export const addSign = (text) => (text.startsWith("-") ? text : `+${text}`);

/** Display `reading` in `element` with `format`, or its state if it is disconnected or invalid. */
export function renderReading(element, reading, format = String, invalidText = "INVALID") {
  if (reading === undefined) setText(element, "no link", "absent");
  else if (!isValid(reading)) setText(element, invalidText, invalidText === "INVALID" ? "invalid" : "faint");
  else if (reading.severity > 0) setText(element, `⚠ ${format(reading.value)}`, "warn");
  else setText(element, format(reading.value), "");
}

/** Return an element that displays `pv`. `invalidText` replaces INVALID where that only means "no value yet". */
export function createReadout(pv, format, invalidText) {
  const element = createElement("span");
  if (pv) {
    element.dataset.pv = pv;
    subscribe([pv], () => renderReading(element, getReading(pv), format, invalidText));
  }
  return element;
}

let commandCount = 0;

/** Put `value` to `pv`, and display the error message if the put fails. */
export async function sendCommand(pv, value) {
  commandCount += 1;
  const sequenceNumber = commandCount;
  const errorMessage = await putValue(pv, value);
  const errorBox = getElement("refusal");
  // A superseded command may display its error, but must not clear or replace one that is displayed.
  if (sequenceNumber !== commandCount && !(errorMessage && errorBox.hidden)) return;
  errorBox.hidden = !errorMessage;
  errorBox.firstChild.textContent = errorMessage ? `⚠ ${errorMessage}` : "";
}

/**
 * Return a click handler that toggles the binary `pv`. Clicks are ignored for CLICK_LOCKOUT_MS after it changes to
 * `safeValue`, so that a double click or a second operator does not revert it.
 */
function createToggleHandler(pv, safeValue) {
  let lastValue;
  let changeTime = -Infinity;
  subscribe([pv], () => {
    if (lastValue !== undefined && getValue(pv) !== lastValue) changeTime = performance.now();
    lastValue = getValue(pv);
  });
  return (event) => {
    event.preventDefault();
    if (lastValue !== safeValue || performance.now() - changeTime > CLICK_LOCKOUT_MS) {
      sendCommand(pv, lastValue ? 0 : 1);
    }
  };
}

/** Bind `checkbox` to the binary `pv` and return it. Its state changes only when the PV does. */
export function bindCheckbox(checkbox, pv, safeValue) {
  subscribe([pv], () => {
    checkbox.checked = getValue(pv) === 1;
    checkbox.disabled = !getReading(pv);
  });
  checkbox.onclick = createToggleHandler(pv, safeValue);
  return checkbox;
}

/** Bind `button` to the binary `pv`, with `labels` indexed by value. It is highlighted at `safeValue`, or else at 1. */
export function bindToggleButton(button, pv, labels, safeValue) {
  const highlightedValue = safeValue ?? 1;
  subscribe([pv], () => {
    setText(button, labels[getValue(pv) ?? 1 - highlightedValue]);
    button.disabled = !getReading(pv);
    button.ariaPressed = getValue(pv) === highlightedValue;
  });
  button.onclick = createToggleHandler(pv, safeValue);
}
