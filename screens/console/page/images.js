// The panel of array outputs: images and one-dimensional profiles.

import { createElement, formatNumber, renderReading } from "./components.js";
import { getReading, isValid, subscribe } from "./connection.js";
import { ACCENT_COLOR, createPlot, escapeHtml } from "./plots.js";

// Luminance increases monotonically, so the color map is also readable in grayscale.
const COLOR_STOPS = [[8, 12, 40], [40, 70, 150], [30, 160, 150], [170, 220, 70], [255, 250, 200]];
const COLOR_MAP = Array.from({ length: 256 }, (_, level) => {
  const position = (level / 256) * (COLOR_STOPS.length - 1);
  const [lowerStop, upperStop] = COLOR_STOPS.slice(Math.floor(position));
  return [...lowerStop.map((value, channel) => value + (upperStop[channel] - value) * (position % 1)), 255];
});
const AXIS_ARROWS = ["→", "↑"];

/** Return the panel with a figure for each of `arrays`, or null if there are none. */
export function createImagesPanel({ arrays }) {
  if (!arrays.length) return null;
  return createElement("div", { className: "gallery" }, ...arrays.map(createFigure));
}

const decodeLevels = (image) => Array.from(atob(image.levels), (character) => character.charCodeAt(0));

function formatAxis({ name, range: [low, high], units }) {
  const rangeText = low === -high ? `±${high}` : `${low}…${high}`;
  return `${name} ${rangeText} ${units}`.trim();
}

function createFigure(array) {
  const isProfile = array.dimensions === 1;
  const content = createElement(isProfile ? "div" : "canvas");
  const statusElement = createElement("span");
  const peakElement = createElement("span", { className: "faint" });
  const redraw = isProfile ? createProfilePlot(array, content) : drawImageIfVisible;

  function drawImageIfVisible() {
    if (content.offsetWidth) drawImage(content, getReading(array.pv).value);
  }

  function updateFigure() {
    const reading = getReading(array.pv);
    statusElement.hidden = isValid(reading);
    content.hidden = !isValid(reading);
    renderReading(statusElement, reading);
    if (isValid(reading)) {
      const alarmPrefix = reading.severity ? "⚠ " : "";
      peakElement.textContent = `${alarmPrefix}peak ${formatNumber(reading.value.high, 3)} ${array.units}`;
      redraw();
    } else {
      peakElement.textContent = "\u00a0";
    }
  }

  subscribe([array.pv], updateFigure);
  new ResizeObserver(updateFigure).observe(content);
  const axes = isProfile ? [] : array.axes.slice(0, 2);
  const axisLabels = axes.map((axis, index) => {
    const text = `${AXIS_ARROWS[index]} ${formatAxis(axis)}`;
    return createElement("span", { className: "faint", title: text }, text);
  });
  return createElement(
    "figure",
    { className: isProfile ? "profile" : "" },
    createElement("div", { className: "picture" }, content, statusElement),
    createElement("figcaption", {}, createElement("b", { title: array.name }, array.name), ...axisLabels, peakElement),
  );
}

/** Draw `image` on `canvas`, with its first index increasing to the right and its second upward. */
function drawImage(canvas, image) {
  const [width, height] = image.shape;
  const pixels = new ImageData(width, height);
  decodeLevels(image).forEach((level, index) => {
    const column = Math.floor(index / height);
    const row = height - 1 - (index % height);
    pixels.data.set(COLOR_MAP[level], 4 * (row * width + column));
  });
  canvas.width = width;
  canvas.height = height;
  canvas.getContext("2d").putImageData(pixels, 0, 0);
}

/** Plot the one-dimensional `array` in `element`, and return a function that requests a redraw. */
function createProfilePlot(array, element) {
  element.style.height = "100%";
  element.style.width = "100%";
  return createPlot(element, () => {
    const reading = getReading(array.pv);
    if (!isValid(reading)) return { traces: [] };
    const profile = reading.value;
    const y = decodeLevels(profile).map((level) => profile.low + (level / 255) * (profile.high - profile.low));
    const [axis] = array.axes;
    const [low, high] = axis?.range ?? [0, array.size];
    const dx = (high - low) / y.length;
    const xAxis = axis ? { title: { text: escapeHtml(`${axis.name} ${axis.units}`), standoff: 2 } } : {};
    return { traces: [{ y, x0: low + dx / 2, dx, mode: "lines", line: { color: ACCENT_COLOR } }], xAxis };
  });
}
