// The connection to the console server: PV updates over a WebSocket, and puts over HTTP.

const MESSAGE_TIMEOUT_MS = 2500; // the connection is dropped after this much silence or added latency
const MAX_CLOCK_DRIFT_MS = 0.5; // per trend sample
const RECONNECT_DELAY_MS = 1000;
const PUT_TIMEOUT_MS = 15000;
const TREND_SAMPLES = 600;
const INVALID_SEVERITY = 3;

const readings = new Map();
const subscribers = new Map();
const CONNECTION_TOPIC = Symbol("connection");
export const TREND_TOPIC = Symbol("trend");
export const trendSamples = [];
export let isConnected = false;

const urlToken = new URLSearchParams(location.hash.slice(1)).get("token");
if (urlToken) {
  sessionStorage.token = urlToken;
  history.replaceState(null, "", location.pathname); // hide the token from the address bar
}
addEventListener("hashchange", () => location.reload());
const authorization = { Authorization: `Bearer ${encodeURIComponent(sessionStorage.token ?? "")}` };

/** Return the {value, severity} of `pv`, or undefined if it is disconnected. */
export function getReading(pv) {
  return readings.get(pv);
}

/** Return whether `reading` is connected, has a value and is not INVALID. */
export function isValid(reading) {
  return reading !== undefined && reading.severity < INVALID_SEVERITY && reading.value !== null;
}

/** Return the value of `pv`, or undefined if it is not valid. */
export function getValue(pv) {
  const reading = getReading(pv);
  return isValid(reading) ? reading.value : undefined;
}

/** Call `callback` now, and once per message that changes the connection or one of `topics` (PVs or TREND_TOPIC). */
export function subscribe(topics, callback) {
  for (const topic of [...topics, CONNECTION_TOPIC]) {
    if (!subscribers.has(topic)) subscribers.set(topic, []);
    subscribers.get(topic).push(callback);
  }
  callback();
}

function notifySubscribers(topics) {
  const callbacks = new Set(topics.flatMap((topic) => subscribers.get(topic) ?? []));
  for (const callback of callbacks) callback();
}

/** Put `value` to `pv`. Resolve to an error message, or to "" on success. */
export async function putValue(pv, value) {
  try {
    const headers = { ...authorization, "Content-Type": "application/json" };
    const body = JSON.stringify({ pv, value });
    const response = await fetch("put", { method: "POST", headers, body, signal: AbortSignal.timeout(PUT_TIMEOUT_MS) });
    return response.ok ? "" : await response.text();
  } catch {
    return "The console did not respond. The command may or may not have been executed.";
  }
}

/** Resolve to {mode, operates}: the console's mode, and whether this page may send operator commands. */
export async function fetchRights() {
  const response = await fetch("rights", { headers: authorization });
  return response.json();
}

/** Connect, and reconnect after any failure. `onLayout` is called with the machine's layout on each connection. */
export function connectFeed(onLayout) {
  const socket = new WebSocket(new URL("feed", location.href).href.replace(/^http/, "ws"));
  let watchdog = setTimeout(handleDisconnect, MESSAGE_TIMEOUT_MS);
  let minLatency = Infinity; // includes the offset between the browser's and the server's clocks

  function handleDisconnect() {
    socket.onmessage = null;
    socket.onclose = null;
    socket.close();
    clearTimeout(watchdog);
    readings.clear();
    isConnected = false;
    notifySubscribers([CONNECTION_TOPIC]);
    setTimeout(connectFeed, RECONNECT_DELAY_MS, onLayout);
  }

  socket.onclose = handleDisconnect;
  socket.onmessage = ({ data }) => {
    clearTimeout(watchdog);
    watchdog = setTimeout(handleDisconnect, MESSAGE_TIMEOUT_MS);
    const message = JSON.parse(data);
    if (message.trend?.length) {
      const latency = performance.now() - 1000 * message.trend.at(-1)[0];
      minLatency = Math.min(minLatency + MAX_CLOCK_DRIFT_MS, latency);
      if (latency > minLatency + MESSAGE_TIMEOUT_MS) {
        handleDisconnect(); // a slow connection must not display stale values as live
        return;
      }
    }
    const changedTopics = Object.keys(message.pvs);
    for (const [pv, entry] of Object.entries(message.pvs)) {
      if (entry) readings.set(pv, { value: entry[0], severity: entry[1] });
      else readings.delete(pv);
    }
    if (message.trend) {
      if (message.layout) trendSamples.length = 0;
      trendSamples.push(...message.trend);
      trendSamples.splice(0, trendSamples.length - TREND_SAMPLES);
      changedTopics.push(TREND_TOPIC);
    }
    if (message.layout) {
      isConnected = true;
      onLayout(message.layout);
      changedTopics.push(CONNECTION_TOPIC);
    }
    notifySubscribers(changedTopics);
  };
}
