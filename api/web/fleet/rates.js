// Tokens a second, from the fleet's totals at each poll. The service keeps no history: that is Prometheus's work.
import { h } from "../core/dom.js";
import { duration } from "../core/format.js";
import { areaChart } from "./charts.js";
import { card } from "./parts.js";

const KEPT_MS = 15 * 60_000;
const LEAST_SPAN_MS = 60_000;
// A step may read hundreds of tokens at once, so a rate is taken over several polls.
const WINDOW_MS = 5000;

/** @typedef {keyof Fleet["totals"]} Kind */
/** @type {[Kind, string][]} */
const KINDS = [
  ["completion_tokens", "Tokens written a second"],
  ["prompt_tokens", "Tokens read a second"],
];
/** @type {(Fleet["totals"] & {time: number})[]} */
let samples = [];

/** @param {Fleet} fleet */
export function sample({ totals }) {
  const time = Date.now();
  samples = [...samples.filter((each) => each.time > time - KEPT_MS), { ...totals, time }];
}

/** [time, rate] @param {Kind} kind */
const rates = (kind) =>
  samples.slice(1).map((now) => {
    const then = samples.findLast((each) => each.time <= now.time - WINDOW_MS) ?? samples[0];
    // The totals begin anew with an empty Redis.
    return [now.time, (1000 * Math.max(0, now[kind] - then[kind])) / Math.max(1000, now.time - then.time)];
  });

/** @param {number} width */
export function rateCards(width) {
  const end = samples.at(-1)?.time ?? 0;
  const span = Math.max(LEAST_SPAN_MS, end - (samples[0]?.time ?? end));
  return KINDS.map(([kind, label], series) => {
    const points = rates(kind).map(([time, rate]) => [1 - (end - time) / span, rate]);
    const chart = areaChart({ label, width, ticks: [`${duration(span / 1000)} ago`, "now"] }, points, series);
    return card(kind, label, h("p", { class: "figure" }, points.at(-1)?.[1].toFixed(1) ?? "–"), chart);
  });
}
