// The line under a reply: what it waits for, or what it cost.
import { count, dotted, duration, whole } from "../core/format.js";

/** @param {Reply} reply */
export const filledContext = ({ result, promptTokens, tokens, contextLimit }) =>
  result?.finish_reason === "length" && contextLimit > 0 && promptTokens + tokens >= contextLimit;

/** @type {(reply: Reply, wait: Wait, isTroubled: boolean) => string} */
export function figuresOf(reply, { job, progress, since, broken }, isTroubled) {
  const tokens = count(reply.tokens, "token");
  if (reply.result) return resultOf(reply, reply.result);
  if (reply.state === "stopping" || reply.state === "stopped") return `Stopped after ${tokens}`;
  if (reply.state !== "running") return "";
  if (broken || isTroubled) return "Reconnecting…";
  if (reply.tokens) return tokens;
  if (progress && since) return readingOf(progress, since);
  return job?.blocked ?? (job?.queue_position ? `Number ${job.queue_position} in the queue` : "Starting…");
}

/** @type {(now: Progress, since: Progress) => string} */
function readingOf({ processed, total, cached, elapsed_ms, workers }, since) {
  const [read, ms] =
    processed > since.processed
      ? [processed - since.processed, elapsed_ms - since.elapsed_ms]
      : [processed - cached, elapsed_ms];
  return dotted(
    `Reading the prompt: ${whole(processed)} of ${count(total, "token")}`,
    read > 0 && ms > 0 && processed < total && `about ${duration(((total - processed) * ms) / read / 1000)} left`,
    workers > 0 && count(workers, "worker"),
  );
}

/** @type {(reply: Reply, result: NonNullable<Reply["result"]>) => string} */
const resultOf = ({ tokens, promptTokens }, { finish_reason, timings }) =>
  dotted(
    count(tokens, "token") + (finish_reason === "length" ? " (limit reached)" : ""),
    timings.predicted_per_second > 0 && `${Number(timings.predicted_per_second).toFixed(1)} tokens/s`,
    `prompt ${whole(promptTokens)} in ${(timings.prompt_ms / 1000).toFixed(2)} s, ${whole(timings.cache_n)} cached`,
    timings.prefill_workers > 1 && `read by ${timings.prefill_workers} workers`,
    timings.draft_n > 0 && `${timings.draft_n_accepted} of ${count(timings.draft_n, "draft")} kept`,
  );
