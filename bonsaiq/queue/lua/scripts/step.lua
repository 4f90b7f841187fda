-- A worker's one call per step. It logs what the step produced, decides who gets the slots, and returns the jobs that
-- the worker now holds, which the worker adopts as they are. So a lost reply needs no repair: the call is repeated.
-- Beside those it returns who can help with a prompt, if the worker has called for that.

local draining, parts, reports = require('lib.draining'), require('lib.parts'), require('lib.reports')
local slots, store, transitions = require('lib.slots'), require('lib.store'), require('lib.transitions')

return function(args)
  store.write_even_if_full()
  local worker = store.record('workers', args.worker)
  if not worker then
    return false
  end
  local held = transitions.held_jobs(worker.name)
  local served = reports.take(worker, held, args.reports)

  local outlook, leaving = worker.draining and draining.outlook(worker) or nil, args.hand_over == 'all'
  local step = {
    worker = worker, running = {}, parked = {}, claimed = 0, prompt_token_s = args.prompt_token_s,
    outlook = outlook, leaving = leaving,
    -- Whether it looks at the queues.
    taking = not leaving and (not outlook or outlook.superseded),
  }
  for _, job in ipairs(held) do
    if job.execution and (leaving or args.hand_over == 'resumable' and not draining.must_run(outlook, job)) then
      transitions.requeue(job)
    elseif job.execution then
      table.insert(job.parked and step.parked or step.running, job)
    end
  end
  slots.assign(step, served)

  local holdings = {}
  for _, list in ipairs({ step.parked, step.running }) do
    for _, job in ipairs(list) do
      holdings[#holdings + 1] = { job.id, job.execution, job.queue.tenant, job.step, job.parked }
    end
  end
  holdings[#holdings + 1] = parts.help(step, args.offer, args.reports)
  return { holdings, parts.call(step, args.call) }
end
