// The header, the warning banner, the event history and the demo's fault injection buttons.

import {
  bindToggleButton, createElement, createReadout, getElement, renderReading, sendCommand, setText,
} from "./components.js";
import { getReading, getValue, isConnected, subscribe } from "./connection.js";

/** Bind the status elements to the PVs in the machine's layout. */
export function initStatus({ name, digest, pvs, hasPermits, advisory: isAdvisory, mishaps: faultPvs }) {
  getElement("name").textContent = name;
  getElement("model").append(createReadout(pvs.model));
  getElement("heartbeat").append(createReadout(pvs.heartbeat));
  getElement("permit-field").hidden = !hasPermits;
  getElement("enable").hidden = isAdvisory;
  getElement("abort").onclick = () => sendCommand(pvs.abort, 1);
  getElement("refusal").lastChild.onclick = () => {
    getElement("refusal").hidden = true;
  };
  bindToggleButton(getElement("enable"), pvs.enable, ["Enable writes", "Disable writes"], 0);
  subscribe([pvs.trust], () => renderReading(getElement("trust"), getReading(pvs.trust)));
  bindIndicator(getElement("permit"), pvs.permitted, ["MISSING", "Granted"]);
  const writeLabels = isAdvisory ? ["Advice only", "Advice only"] : ["DISABLED", "Enabled"];
  bindIndicator(getElement("writes"), pvs.enable, writeLabels);
  subscribe([pvs.heartbeat, pvs.trust, pvs.message, pvs.permitted, pvs.config], () => renderBanner(name, digest, pvs));
  subscribe([pvs.history], () => {
    if (getReading(pvs.history)) renderHistory(getValue(pvs.history));
  });
  if (faultPvs.detune) {
    getElement("mishaps").hidden = false;
    getElement("detune").onclick = () => sendCommand(faultPvs.detune, 1);
    bindToggleButton(getElement("drift"), faultPvs.drift, ["Start a drift", "Stop the drift"]);
    bindToggleButton(getElement("no-permit"), faultPvs.no_permit, ["Drop the permit", "Grant the permit"]);
    getElement("no-permit").hidden = !hasPermits;
  }
}

/** Display the binary `pv` in `element`, with `labels` indexed by value. The value 0 is displayed as a warning. */
function bindIndicator(element, pv, labels) {
  subscribe([pv], () => {
    const value = getValue(pv);
    renderReading(element, getReading(pv) ? { value: labels[value], severity: 1 - value } : undefined);
  });
}

/** Return `message` from the last occurrence of `keyword` onward, or `keyword` if it does not occur. */
function extractReason(message, keyword) {
  return message.includes(keyword) ? message.slice(message.lastIndexOf(keyword)) : keyword;
}

function renderBanner(name, digest, pvs) {
  const isDisconnected = !getReading(pvs.heartbeat);
  const hasConfigMismatch = (getValue(pvs.config) ?? digest) !== digest;
  const trust = getReading(pvs.trust)?.value ?? "OK";
  let text = getValue(pvs.permitted) === 0 ? "A permit is missing, so nothing can move." : "";
  if (trust !== "OK") {
    // MESSAGE ends with the reason why TRUST is not OK.
    const keyword = trust === "NO_DATA" ? "Predictions are INVALID" : trust;
    text = `${extractReason(getValue(pvs.message) ?? "", keyword)} ${text}`;
  }
  if (hasConfigMismatch) {
    text = "The agent has ANOTHER CONFIG than this console, so this page may mislead. Restart the console.";
  }
  if (isDisconnected) {
    text = `NO CONNECTION to the ${isConnected ? "agent" : "console"}. No value is live. Reconnecting…`;
  }
  setText(getElement("banner"), `⚠ ${text}`, trust === "NO_DATA" ? "invalid" : "");
  getElement("banner").hidden = !text;
  document.body.classList.toggle("lost", isDisconnected || hasConfigMismatch);
  document.title = `${isDisconnected ? "NO CONNECTION · " : ""}${name} · beamtwin`;
}

function renderHistory(historyText) {
  const today = new Date().toDateString().slice(4, 10);
  const items = historyText.split("\n").map((line) => {
    const [, day, time, text] = line.match(/^(\S+ \S+) (\S+) (.*)/) ?? [];
    if (!text) return "";
    return createElement("li", {}, createElement("time", {}, day === today ? time : `${day} ${time}`), text);
  });
  getElement("history").replaceChildren(...items);
}
