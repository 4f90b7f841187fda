// The operator's view of the fleet.
import { byId, oncePerFrame, patch } from "../core/dom.js";
import { keyChanged } from "../core/key.js";
import { polled, service } from "../core/service.js";
import { modelsCard, queuesCard, storeCard, tenantsCard, tiles, workersCard } from "./cards.js";
import { forgetJobs, jobsCard, loadJobs } from "./jobs.js";
import { quiet } from "./parts.js";
import { rateCards, sample } from "./rates.js";
import { forgetUsage, loadUsage, usageCard } from "./usage.js";

const root = byId("fleet-view");
let isLoading = false;

const chartWidths = () => ["prompt_tokens", "usage"].map((id) => root.querySelector(`#${id} .chart`)?.clientWidth ?? 0);

const draw = oncePerFrame(() => {
  const { fleet, trouble } = service;
  if (root.hidden) return;
  if (!fleet) return patch(root, [quiet("Nothing is known of the fleet yet.")]);
  const widths = chartWidths();
  const cards = [tenantsCard, modelsCard, queuesCard, workersCard, storeCard].map((card) => card(fleet));
  root.classList.toggle("stale", Boolean(trouble));
  patch(root, [tiles(fleet), ...rateCards(widths[0]), jobsCard(), ...cards, usageCard(widths[1], refreshFleet)]);
  // A chart's width is known only once it has been drawn.
  if (String(chartWidths()) !== String(widths)) draw();
});

export async function refreshFleet() {
  draw();
  if (root.hidden || service.trouble || isLoading) return;
  isLoading = true;
  await Promise.all([loadJobs(), loadUsage()]);
  isLoading = false;
  draw();
}

export function setUpFleet() {
  polled.listen(() => service.fleet && !service.trouble && sample(service.fleet));
  polled.listen(refreshFleet);
  for (const forget of [forgetJobs, forgetUsage]) keyChanged.listen(forget);
  new ResizeObserver(draw).observe(root);
}
