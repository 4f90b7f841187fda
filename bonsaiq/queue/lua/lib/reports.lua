-- What a worker's steps produced: into the jobs' logs, and onto their tenants' accounts.

local fleet, jobs, rq, shares = require('lib.fleet'), require('lib.jobs'), require('lib.rq'), require('lib.shares')
local tenants, transitions, unread = require('lib.tenants'), require('lib.transitions'), require('lib.unread')
local call = redis.call

local reports = {}

-- Returns the prompt and reply tokens that count as usage.
local function log(job, report)
  local before, last = job.tokens, nil
  for _, event in ipairs(report.events) do
    local kind, packed, tokens = event[1], event[2], event[3]
    if kind == 'done' or kind == 'failed' then
      last = event
      break
    end
    jobs.append(job, packed, tokens)
    if kind == 'progress' then
      call('HSET', job.key, 'progress', event[4])
    end
  end
  local drawn = job.tokens - before
  -- A replay takes a slot's time, so it counts towards fairness. Usage counts what was computed beyond the furthest
  -- place in the prompt that any attempt has come to.
  local furthest = math.max(job.prompt_charged, report.processed)
  local read = math.min(report.prefilled, furthest - job.prompt_charged)
  tenants.record_usage(job.queue.tenant, read, drawn)
  shares.charge(job.queue, report.prefilled, drawn + report.surcharge)

  if report.prefilled > 0 then -- a resumed job reports no progress, so it counts until its next token
    unread.set(job.queue.model, job.id, drawn > 0 and 0 or math.max(job.prompt_tokens - report.processed, 0))
  end

  job.step, job.reach = report.step, job.reach + report.prefilled + drawn
  job.turn = job.turn + report.prefilled + drawn + report.surcharge
  job.deaths = drawn > 0 and 0 or job.deaths
  call('HSET', job.key, 'step', job.step, 'turn', job.turn, 'reach', job.reach, 'tokens', job.tokens,
    'event', job.event, 'deaths', job.deaths, 'prompt_charged', furthest)
  if last then
    transitions.finish(job, last[1] == 'done' and 'finished' or 'failed', last[2])
    rq.count_outcome(job.worker, last[1] == 'done')
  end
  return read, drawn
end

-- Takes each report that is the next of its job's present execution. Returns the jobs that were served.
function reports.take(worker, held, by_job)
  local served, prompt_total, reply_total = {}, 0, 0
  for _, job in ipairs(held) do
    local report = by_job[job.id]
    if report and report.execution == job.execution then
      if report.step == job.step + 1 then
        local read, drawn = log(job, report)
        served[#served + 1], prompt_total, reply_total = job, prompt_total + read, reply_total + drawn
      elseif report.step > job.step then
        transitions.requeue(job) -- Redis lost writes in a failover, so the job goes on from the log that is left
      end
    end
  end
  fleet.add_to_total(worker.model, 'prompt_tokens', prompt_total)
  fleet.add_to_total(worker.model, 'completion_tokens', reply_total)
  return served
end

return reports
