// The live view of workers, queues and tenants' shares.
import { byId, count, element } from "./dom.js";

const MOST_ROWS = 12;

export function showFleet({ workers, queues, tenants }) {
  const waiting = queues.filter((queue) => queue.queued || queue.running);
  byId("fleet-view").replaceChildren(
    ...section("Workers", "None is running.", workers.map(workerRow)),
    ...section("Queues", "Nothing is waiting.", waiting.map(queueRow)),
    ...section("Share of recent tokens", "Nobody has asked lately.", tenants.toSorted((a, b) => b.share - a.share).map(tenantRow)),
  );
}

export function showFleetTrouble(message) {
  byId("fleet-view").replaceChildren(element("p", { className: "error" }, message));
}

function section(title, whenEmpty, rows) {
  const note = rows.length > MOST_ROWS ? `and ${rows.length - MOST_ROWS} more` : rows.length ? "" : whenEmpty;
  return [element("h3", {}, title), ...rows.slice(0, MOST_ROWS), element("p", { className: "quiet" }, note)];
}

function workerRow({ name, model, slots, running, parked, draining }) {
  const state = [`${running} of ${count(slots, "slot")}`, parked && `${parked} parked`, draining && "draining"];
  return gauge(name, state.filter(Boolean).join(", "), running / slots, model);
}

const queueRow = ({ model, priority, queued, running }) =>
  gauge(priority === "background" ? `${model} (background)` : model, `${queued} waiting, ${running} running`);

const tenantRow = ({ name, share, queued }) =>
  gauge(name, `${Math.round(100 * share)}%${queued ? `, ${queued} waiting` : ""}`, share);

function gauge(label, figure, fraction, title = label) {
  const bar = fraction === undefined ? [] : [element("progress", { value: fraction, ariaHidden: "true" })];
  return element("div", { className: "gauge", title }, element("span", {}, label), element("span", { className: "quiet" }, figure), ...bar);
}
