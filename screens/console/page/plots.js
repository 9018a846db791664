// Rate-limited Plotly plots. Plotly loads asynchronously, so that it does not delay the numeric readouts.

const ROOT_STYLE = getComputedStyle(document.documentElement);
export const ACCENT_COLOR = ROOT_STYLE.getPropertyValue("--accent").trim();
export const TEXT_COLOR = ROOT_STYLE.getPropertyValue("--ink").trim();
export const BAND_COLOR = `${ACCENT_COLOR}33`;
const MAX_CPU_FRACTION = 0.005; // of one core, for each continuously updating plot

const plotlyLoaded = new Promise((resolve) => {
  document.head.append(Object.assign(document.createElement("script"), { src: "plotly.min.js", onload: resolve }));
});

/** Escape `text` for Plotly, which interprets HTML tags. */
export const escapeHtml = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
export const formatLabel = ({ name, units }) => escapeHtml(units ? `${name}, ${units}` : name);

/**
 * Return a function that requests a redraw of `element` from `buildFigure()`. A hidden plot is not drawn. The redraw
 * period grows with the drawing time, from `minPeriodMs` to `maxPeriodMs`.
 */
export function createPlot(element, buildFigure, minPeriodMs = 1000, maxPeriodMs = 3000) {
  let periodMs = minPeriodMs;
  let isScheduled = false;
  let lastDrawTime = 0;

  async function drawPlot() {
    await plotlyLoaded;
    isScheduled = false;
    lastDrawTime = performance.now();
    if (!element.offsetWidth) return;
    const { traces, xAxis = {}, yAxis = {}, title, margin } = buildFigure();
    const fontSize = parseFloat(ROOT_STYLE.fontSize);
    const axisDefaults = {
      gridcolor: "#e1e5e9",
      zeroline: false,
      fixedrange: true,
      exponentformat: "e",
      ticklabelstandoff: 3,
    };
    const topMargin = title ? 1.5 * fontSize : 6;
    const bottomMargin = (xAxis.title ? 2.6 : 1.5) * fontSize;
    const layout = {
      width: element.clientWidth,
      height: element.clientHeight,
      margin: { l: 3.6 * fontSize, r: 8, t: topMargin, b: bottomMargin, ...margin },
      title: { text: title, x: 0, xref: "paper", y: 1, yanchor: "top", pad: { t: 4 }, font: { size: 0.9 * fontSize } },
      font: { family: ROOT_STYLE.fontFamily, size: 0.8 * fontSize, color: TEXT_COLOR },
      paper_bgcolor: "transparent",
      plot_bgcolor: "#fff",
      showlegend: false,
      xaxis: { ...axisDefaults, ...xAxis },
      yaxis: { ...axisDefaults, ...yAxis },
    };
    if (!element.firstChild) element.append(document.createElement("div"));
    element.style.contain = "strict"; // otherwise the plot's size would keep its container from shrinking
    Plotly.react(element.firstChild, traces, layout, { staticPlot: true });
    const drawDurationMs = performance.now() - lastDrawTime;
    periodMs = Math.min(Math.max(drawDurationMs / MAX_CPU_FRACTION, minPeriodMs), maxPeriodMs);
  }

  function requestRedraw() {
    if (isScheduled) return;
    isScheduled = true;
    setTimeout(() => requestAnimationFrame(drawPlot), lastDrawTime + periodMs - performance.now());
  }

  new ResizeObserver(requestRedraw).observe(element);
  return requestRedraw;
}
