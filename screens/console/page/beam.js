// The table of outputs, and the trend plots of the selected ones.

import {
  addSign, createCell, createElement, createNameCell, createReadout, createUnitsCell, formatNumber, formatOutput,
  getElement, setText,
} from "./components.js";
import { TREND_TOPIC, getReading, getValue, subscribe, trendSamples } from "./connection.js";
import { ACCENT_COLOR, BAND_COLOR, TEXT_COLOR, createPlot, formatLabel } from "./plots.js";

const INITIAL_TREND_COUNT = 2;
const MAX_TREND_COUNT = 4;
const Z_SCORE_95 = 1.96;
const MIN_TREND_SECONDS = 30;

/** Build the table and the trend plots of `outputs`. */
export function initBeamPanel({ outputs }) {
  const defaultOutputs = outputs.toSorted((a, b) => getRank(a) - getRank(b)).slice(0, INITIAL_TREND_COUNT);
  const checkboxes = outputs.map((output) =>
    createElement("input", { type: "checkbox", checked: defaultOutputs.includes(output) }),
  );
  const plotElements = outputs.map(() => createElement("div"));

  function updateSelection() {
    const isAtLimit = checkboxes.filter((checkbox) => checkbox.checked).length >= MAX_TREND_COUNT;
    checkboxes.forEach((checkbox, index) => {
      plotElements[index].hidden = !checkbox.checked;
      checkbox.disabled = isAtLimit && !checkbox.checked;
      checkbox.onchange = updateSelection;
      checkbox.title = "Show its trend";
    });
  }

  updateSelection();
  getElement("trends").append(...plotElements);
  outputs.forEach((output, index) => {
    getElement("outputs").append(createOutputRow(output, checkboxes[index]));
    const requestRedraw = createPlot(plotElements[index], () => buildTrendFigure(output));
    subscribe([TREND_TOPIC], requestRedraw);
  });
}

/** Return the sort key of `output`: objectives first, then constraints, then other measured outputs. */
function getRank(output) {
  if (output.goal) return 0;
  if (output.bounded) return 1;
  return output.measured ? 2 : 3;
}

function createOutputRow(output, checkbox) {
  const formatValue = (value) => formatOutput(output, value);
  const sigmaElement = createElement("span");
  const residualElement = createElement("span");
  subscribe([output.predicted, output.predictedSigma, output.measured], () => {
    const sigma = getValue(output.predictedSigma);
    const residual = getValue(output.measured) - getValue(output.predicted);
    const sigmaText = sigma === undefined ? "unknown" : formatNumber(sigma, 2);
    setText(sigmaElement, getValue(output.predicted) === undefined ? "" : `± ${sigmaText}`, "faint");
    setText(residualElement, Number.isNaN(residual) ? "" : addSign(formatNumber(residual, 2)), "faint");
  });
  return createElement(
    "tr",
    { className: output.goal ? "key" : "" },
    createNameCell(output, createElement("label", {}, checkbox, output.name)),
    createCell(createReadout(output.predicted, formatValue)),
    createCell(sigmaElement),
    createCell(createReadout(output.measured, formatValue)),
    createCell(residualElement),
    createUnitsCell(output),
  );
}

function buildTrendFigure(output) {
  const endTime = trendSamples.at(-1)?.[0] ?? 0;
  const x = trendSamples.map((sample) => sample[0] - endTime);
  const getSeries = (key) => trendSamples.map((sample) => sample[output.trend[key]] ?? null);
  const predicted = getSeries("predicted");
  const band = computeConfidenceBand(x, predicted, getSeries("predictedSigma"), output.units === "%");
  const traces = [
    { ...band, mode: "lines", fill: "toself", fillcolor: BAND_COLOR, line: { width: 0 } },
    { x, y: getSeries("measured"), mode: "markers", marker: { color: TEXT_COLOR, size: 3.5, maxdisplayed: 150 } },
    { x, y: predicted, mode: "lines", line: { color: ACCENT_COLOR, width: 2 } },
  ];
  const title = formatLabel(output) + (getReading(output.predicted ?? output.measured) ? "" : " (no link)");
  const xAxis = { range: [Math.min(x[0] ?? 0, -MIN_TREND_SECONDS), 0], ticksuffix: " s", nticks: 6 };
  return { traces, title, xAxis, yAxis: { nticks: 5 } };
}

/** Return the 95 % band as {x, y}: one null-terminated polygon for each contiguous segment of valid predictions. */
function computeConfidenceBand(times, means, sigmas, isPercentage) {
  function computeBound(index, sign) {
    const mean = means[index];
    const bound = mean + sign * Z_SCORE_95 * sigmas[index];
    return isPercentage && mean >= 0 && mean <= 100 ? Math.min(Math.max(bound, 0), 100) : bound;
  }

  const polygons = { x: [], y: [] };
  let segmentIndices = [];
  const terminatedMeans = [...means, null]; // the null ends the last segment
  terminatedMeans.forEach((mean, sampleIndex) => {
    if (mean !== null && sigmas[sampleIndex] !== null) {
      segmentIndices.push(sampleIndex);
    } else if (segmentIndices.length) {
      const segmentTimes = segmentIndices.map((index) => times[index]);
      const upperBounds = segmentIndices.map((index) => computeBound(index, 1));
      const lowerBounds = segmentIndices.map((index) => computeBound(index, -1));
      polygons.x.push(...segmentTimes, ...segmentTimes.toReversed(), null);
      polygons.y.push(...upperBounds, ...lowerBounds.toReversed(), null);
      segmentIndices = [];
    }
  });
  return polygons;
}
