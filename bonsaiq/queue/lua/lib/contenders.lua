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

-- The queues of the `width` lowest waiting tenants, and of those under their account's entry in `user_ceilings`, that
-- have a job for this worker. Where the scan may have missed some, it adds others that have one.
local function queued(worker, background, ceiling, user_ceilings, width)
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
  for _, account in ipairs(shares.waiting(pool, nil, ceiling, width)) do
    add(#queues < width and shares.waiting(pool, account, math.huge, width) or {})
  end
  for account, user_ceiling in pairs(user_ceilings) do
    add(shares.waiting(pool, account, user_ceiling, width))
  end
  if passed_over and width == 1 then
    return queued(worker, background, ceiling, user_ceilings, SCANNED)
  elseif passed_over or ceiling == math.huge and (width > 1 or #queues == 0) then
    add(backlog.some_fitting(pool, worker.context_limit, SCANNED, #queues))
  end
  return queues
end

-- An iterator, of parked jobs alone if there is no `ceiling`. The lowest queued tenant nearly always gets the slot,
-- so the others are read only once it has not.
local function in_turn(step, background, ceiling, user_ceilings)
  local function scan(width)
    local queues = ceiling and queued(step.worker, background, ceiling, user_ceilings, width) or {}
    return with_parked(step, background, queues)
  end
  local list, position, is_whole, given = scan(1), 0, false, {}
  return function()
    if not is_whole and list[position] and not list[position].job then
      list, position, is_whole = scan(SCANNED), 0, true
    end
    while position < #list do
      position = position + 1
      local name = list[position].job or list[position].queue.name
      if not given[name] then
        given[name] = true
        return list[position]
      end
    end
  end
end

function contenders.for_free_slot(step, background)
  return in_turn(step, background, step.taking and math.huge, {})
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
  return ceiling and in_turn(step, false, with_queued and ceiling, user_ceilings) or function() end
end

return contenders
