-- Fills a worker's free slots, and pre-empts. `step` is its state within one call; scripts/step.lua makes it.

local claims, draining, fleet = require('lib.claims'), require('lib.draining'), require('lib.fleet')
local fairness, limits, placement = require('policy.fairness'), require('policy.limits'), require('policy.placement')
local contenders, shares, store = require('lib.contenders'), require('lib.shares'), require('lib.store')
local transitions = require('lib.transitions')
local call, own = redis.call, require('lib.keys').own

local slots = {}

local function remove(list, job)
  for i, other in ipairs(list) do
    if other == job then
      return table.remove(list, i)
    end
  end
end

local function grant(step, job)
  if job.parked then
    remove(step.parked, job)
  else
    step.claimed = step.claimed + 1
    transitions.claim(job, step.worker, string.format('%d%06d%03d', store.seconds, store.microseconds, step.claimed))
  end
  table.insert(step.running, job)
  transitions.run(job)
end

local function park(step, job)
  table.insert(step.parked, remove(step.running, job))
  transitions.park(job)
end

-- The parked jobs that wait for a slot, and those that wait for their tenant's token rate.
local function split_parked(step)
  local waiting, paused = {}, {}
  for _, job in ipairs(step.parked) do
    table.insert(claims.overdrawn_s(step, job) > 0 and paused or waiting, job)
  end
  return waiting, paused
end

-- A paused job gives up its place to any other.
local function free_places(step)
  return step.worker.parking_places - #split_parked(step)
end

-- A front end's users displace each other, and so come to hold more jobs here than there are slots, as no single tenant
-- does. The parked ones past that number have only borrowed their places. Oldest first.
local function borrowers(step)
  local held, found, waiting = {}, {}, split_parked(step)
  table.sort(waiting, function(a, b) return a.execution < b.execution end)
  for _, list in ipairs({ step.running, waiting }) do
    for _, job in ipairs(list) do
      local queue = job.queue
      if queue.tenant ~= queue.account and not queue.background then
        held[queue.account] = (held[queue.account] or 0) + 1
        found[#found + 1] = held[queue.account] > step.worker.slots and job or nil
      end
    end
  end
  return found
end

local function of_others(list, account)
  local found = {}
  for _, job in ipairs(list) do
    found[#found + 1] = job.queue.account ~= account and job or nil
  end
  return found
end

local function pause_if_overdrawn(step, job)
  local overdrawn_s = claims.overdrawn_s(step, job)
  if overdrawn_s > 0 then
    -- If a parked job takes the slot, the two trade places.
    local has_place = #step.parked < step.worker.parking_places or #split_parked(step) > 0
    local action = limits.pause(overdrawn_s, has_place and not placement.runs_alone(job))
    if action == 'park' then
      park(step, job)
    elseif action == 'requeue' then
      transitions.requeue(remove(step.running, job))
    end
  end
end

-- The last free place is kept for an account that has nothing here or, where there is but one, for such a user.
local function may_take_last_place(step, queue)
  local name = shares.is_only_account(queue) and 'tenant' or 'account'
  for _, list in ipairs({ step.running, step.parked }) do
    for _, job in ipairs(list) do
      if job.queue[name] == queue[name] and not job.queue.background then
        return false
      end
    end
  end
  return true
end

local function preempt(step)
  local running, free, borrowed = {}, free_places(step), borrowers(step)
  for i, job in ipairs(step.running) do
    local standing = shares.standing(job.queue)
    standing.job, standing.background = job, job.queue.background
    standing.turn, standing.execution = job.turn, job.execution
    running[i] = standing
  end
  for contender in contenders.against(step, running, step.taking and free + #borrowed > 0) do
    local victim, lent = fairness.victim(running, contender), of_others(borrowed, contender.account)
    local places = free + #lent
    -- A parked job needs no free place: it trades with the victim.
    local job = victim and (contender.job
      or places > 0 and (places > 1 or victim.background or may_take_last_place(step, contender.queue))
      and claims.first_of(step, contender.queue))
    if job and (job.parked and claims.may_resume(step, job) or not job.parked and not placement.runs_alone(job)) then
      if not job.parked and free <= 0 then
        transitions.requeue(remove(step.parked, lent[#lent]))
      end
      park(step, victim.job)
      grant(step, job)
      return true
    end
  end
end

-- A tenant at its slot cap is on no waiting list, so its own background job has to make way unasked. One that can
-- end nowhere else runs on, since a draining worker has no time to lose.
local function blocks_own_tenant(step, job)
  return job.queue.background and claims.room_for_background(step, job.queue.tenant) < 0
    and not draining.must_run(step.outlook, job)
end

local function isolated(step)
  return step.running[1] and placement.runs_alone(step.running[1])
end

-- `served` are the jobs that this call has charged for.
function slots.assign(step, served)
  local worker, running = step.worker, step.running
  shares.advance_floors(served, (split_parked(step)))
  for i = #running, 1, -1 do
    pause_if_overdrawn(step, running[i])
  end
  for i = #running, 1, -1 do
    if free_places(step) > 0 and not isolated(step) and blocks_own_tenant(step, running[i]) then
      park(step, running[i])
    end
  end
  while #running < worker.slots and not isolated(step) do
    local job = claims.next_job(step)
    if not job then
      break
    end
    grant(step, job)
  end
  repeat
  until #running < worker.slots or isolated(step) or not preempt(step)
  while #step.parked > worker.parking_places do
    local _, paused = split_parked(step)
    transitions.requeue(remove(step.parked, paused[#paused]))
  end

  if step.taking and not worker.draining and not isolated(step) and #running < worker.slots then
    call('ZADD', own('free', worker.model), worker.slots - #running, worker.name)
  else
    call('ZREM', own('free', worker.model), worker.name)
  end
  if step.claimed > 0
    and call('EXISTS', own('waiting', worker.model), own('waiting', worker.model, 'background')) > 0 then
    fleet.wake_roomiest(worker.model)
  end
end

return slots
