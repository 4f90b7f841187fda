// Who runs and who waits. An admin sees and cancels everyone's jobs, and anyone else their own.
import { call, explain, Refusal } from "../core/api.js";
import { button, h } from "../core/dom.js";
import { count, duration, whole } from "../core/format.js";
import { pollNow } from "../core/service.js";
import { toast } from "../core/toast.js";
import { badge, card, quiet, table } from "./parts.js";

const PAGE = 100;
// Asked for apart, so that a long queue cannot hide those that run.
const ACTIVE = ["running", "queued"];

/** @type {Job[]} */
let jobs = [];
let hasMore = false;
let trouble = "";
/** Unknown until it has been tried with the key in use. @type {boolean | undefined} */
let isAdmin;

export const forgetJobs = () => ([jobs, isAdmin] = [[], undefined]);

export async function loadJobs() {
  try {
    const paths = isAdmin === false ? ["v1/jobs?"] : ACTIVE.map((status) => `v1/admin/jobs?status=${status}&`);
    const pages = await Promise.all(paths.map((path) => call("GET", `${path}limit=${PAGE}`)));
    /** @type {Job[]} */
    const all = pages.flatMap(({ data }) => data).filter(({ status }) => ACTIVE.includes(status));
    jobs = [...new Map(all.map((job) => [job.id, job])).values()];
    jobs.sort((a, b) => ACTIVE.indexOf(a.status) - ACTIVE.indexOf(b.status) || a.created - b.created);
    isAdmin ??= true;
    [hasMore, trouble] = [isAdmin && pages.some((page) => page.has_more), ""];
  } catch (error) {
    if (error instanceof Refusal && error.status === 403 && isAdmin !== false) {
      isAdmin = false;
      await loadJobs();
    } else trouble = explain(error);
  }
}

/** @type {(label: string, question: string, path: string) => View} */
function cancelButton(label, question, path) {
  async function onclick() {
    if (!confirm(question)) return;
    await call("DELETE", path).catch((error) => toast(`Not cancelled. ${explain(error)}`));
    pollNow();
  }
  return button(label, onclick, { class: "small danger" });
}

/** `counted` leaves out parked jobs. @type {(name: string, counted: number) => View} */
export const cancelTenantButton = (name, counted) =>
  isAdmin &&
  (counted > 0 || jobs.some(({ tenant }) => tenant === name)) &&
  cancelButton(
    "Cancel all",
    `Cancel every job and batch of ${name}?`,
    `v1/admin/tenants/${encodeURIComponent(name)}/jobs`,
  );

/** @param {Job} job */
const cancelJobButton = ({ id, tenant }) =>
  cancelButton("Cancel", `Cancel this job${tenant ? ` of ${tenant}` : ""}?`, `v1/${isAdmin ? "admin/" : ""}jobs/${id}`);

/** @param {Job} job */
function workOf({ blocked, progress, usage }) {
  if (usage.completion_tokens) return `${count(usage.completion_tokens, "token")} written`;
  return blocked ?? `${whole(progress?.processed ?? 0)} of ${count(usage.prompt_tokens, "token")} read`;
}

export const jobsCard = () =>
  card(
    "jobs",
    isAdmin === false ? "Your jobs" : "Jobs",
    trouble && h("p", { class: "error" }, trouble),
    table(
      jobs,
      (job) => job.id,
      {
        Tenant: (job) => job.tenant ?? "You",
        State: (job) => badge(job.status === "queued" ? "waiting" : job.parked ? "parked" : "running"),
        Model: (job) => (job.priority === "background" ? `${job.model} (background)` : job.model),
        Work: workOf,
        "#Age": (job) => duration(Date.now() / 1000 - job.created),
        "#Action": cancelJobButton,
      },
      "Nothing runs or waits.",
    ),
    hasMore && quiet(`At most ${PAGE} of each state are listed. Tenants has the full counts.`),
  );
