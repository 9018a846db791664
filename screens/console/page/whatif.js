// The what-if panel: trial input values for the model, which are never written to the machine.

import {
  createCell, createElement, createNameCell, createReadout, createTable, createUnitsCell, formatInput, formatOutput,
} from "./components.js";
import { getValue, putValue, subscribe } from "./connection.js";

const SLIDER_STEPS = 500;

/** Return the panel with a slider for each of `inputs` and the predicted `outputs`, or null if there are no inputs. */
export function createWhatIfPanel({ inputs, outputs, pvs }) {
  if (!inputs.length) return null;
  const errorElement = createElement("p", { className: "warn", hidden: true });
  const renderError = (message) => {
    errorElement.textContent = `⚠ ${message}`;
    errorElement.hidden = !message;
  };
  subscribe([pvs.whatifMessage], () => renderError(getValue(pvs.whatifMessage)));
  const setters = inputs.map((input) => createCoalescingSetter(input.whatif, renderError));
  const createCopyButton = (label, getSourceValue) => {
    const onclick = () => inputs.forEach((input, index) => setters[index](getSourceValue(input)));
    return createElement("button", { onclick }, label);
  };
  const buttons = createElement(
    "div",
    { className: "buttons" },
    createCopyButton("Copy machine", (input) => getValue(input.present)),
    createCopyButton("Copy proposal", (input) => getValue(input.proposed) ?? getValue(input.present)),
  );
  const inputRows = inputs.map((input, index) => createSliderRow(input, setters[index]));
  const outputRows = outputs.filter((output) => output.whatif).map(createPredictionRow);
  const inputTable = createSizedTable(inputRows, [29, 32, 25, 14]);
  const outputTable = createSizedTable(outputRows, [38, 32, 30]);
  return createElement(
    "div",
    {},
    createElement("div", { className: "stack wide" }, inputTable),
    createElement("div", { className: "stack" }, errorElement, outputTable, buttons),
  );
}

function createSizedTable(rows, widthPercentages) {
  const container = createTable([], rows);
  const columns = widthPercentages.map((percentage) => createElement("col", { width: `${percentage}%` }));
  container.firstChild.prepend(createElement("colgroup", {}, ...columns));
  return container;
}

/** Return a setter for `pv` that has one put in flight and queues only the latest value, so puts stay in order. */
function createCoalescingSetter(pv, onError) {
  let pendingValue;
  let isBusy = false;
  return async (value) => {
    pendingValue = value;
    if (isBusy) return;
    isBusy = true;
    while (Number.isFinite(pendingValue)) {
      const nextValue = pendingValue;
      pendingValue = undefined;
      const errorMessage = await putValue(pv, nextValue);
      if (errorMessage) onError(errorMessage);
    }
    isBusy = false;
  };
}

function createSliderRow(input, setValue) {
  const [min, max] = input.range;
  const ariaLabel = `What-if ${input.name}`;
  const slider = createElement("input", { type: "range", min, max, step: (max - min) / SLIDER_STEPS, ariaLabel });
  const field = createElement("input", { type: "number", step: "any", ariaLabel: `${ariaLabel}, as a number` });
  slider.oninput = () => setValue(slider.valueAsNumber);
  field.onchange = () => {
    setValue(field.valueAsNumber);
    field.blur();
  };
  subscribe([input.whatif], () => {
    const value = getValue(input.whatif);
    field.disabled = value === undefined;
    slider.disabled = value === undefined;
    if (!slider.matches(":active")) slider.value = value;
    if (document.activeElement !== field) field.value = value === undefined ? "" : formatInput(input, value);
  });
  return [createNameCell(input), createCell(slider), createCell(field), createUnitsCell(input)];
}

function createPredictionRow(output) {
  const readout = createReadout(output.whatif, (value) => formatOutput(output, value));
  return [createNameCell(output), createCell(readout), createUnitsCell(output)];
}
