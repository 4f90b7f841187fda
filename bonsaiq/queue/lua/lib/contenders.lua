-- Who wants a slot on a worker, lowest first. Each is a standing, with `job` if that is parked on the worker.

local backlog, fairness, keys = require('lib.backlog'), require('policy.fairness'), require('lib.keys')
local shares = require('lib.shares')

local contenders = {}

local SCANNED = 16

-- Parked jobs come first among equals, and the oldest of them first.
local function with_parked(step, background, queues)
  table.sort(step.parked, function(a, b) return a.execution < b.execution end)
  local list = {}
  for _, job in ipairs(step.parked) do
    if job.queue.background == background then
      list[#list + 1] = shares.standing(job.queue)
      list[#list].job = job
    end
  end
  for _, queue in ipairs(queues) do
    list[#list + 1] = shares.standing(queue)
  end
  return fairness.rank(list)
end

-- The queues of the lowest waiting tenants, and of those under their account's entry in `user_ceilings`, that have a
-- job for this worker. The scan is short, so where it may have missed some it adds others that have one.
local function queued(worker, background, ceiling, user_ceilings)
  local pool, queues, seen, passed_over = keys.queue(worker.model, '', background).pool, {}, {}, false
  local function add(tenants)
    for _, tenant in ipairs(tenants) do
      local queue = not seen[tenant] and keys.queue(worker.model, tenant, background)
      if queue and backlog.has_fitting(queue, worker.context_limit) then
        queues[#queues + 1] = queue
      elseif queue then
        passed_over = true
      end
      seen[tenant] = true
    end
  end
  for _, account in ipairs(shares.waiting(pool, nil, ceiling, SCANNED)) do
    add(#queues < SCANNED and shares.waiting(pool, account, math.huge, SCANNED) or {})
  end
  for account, user_ceiling in pairs(user_ceilings) do
    add(shares.waiting(pool, account, user_ceiling, SCANNED))
  end
  if passed_over or ceiling == math.huge then
    add(backlog.some_fitting(pool, worker.context_limit, SCANNED, #queues))
  end
  return queues
end

function contenders.for_free_slot(step, background)
  return with_parked(step, background, step.taking and queued(step.worker, background, math.huge, {}) or {})
end

-- Interactive ones that may be low enough to displace one of `running`, which are as fairness.victim takes them.
function contenders.against(step, running, with_queued)
  local ceiling, user_ceilings = nil, {}
  for _, job in ipairs(running) do
    local counter, user_counter = fairness.yields_up_to(job)
    if counter then
      ceiling = math.max(ceiling or counter, counter)
      user_ceilings[job.account] = math.max(user_ceilings[job.account] or user_counter, user_counter)
    end
  end
  if not ceiling then
    return {}
  end
  return with_parked(step, false, with_queued and queued(step.worker, false, ceiling, user_ceilings) or {})
end

return contenders
