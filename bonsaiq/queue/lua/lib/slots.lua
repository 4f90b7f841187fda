-- Fills a worker's free slots, and pre-empts. `step` is its state within one call; scripts/step.lua makes it.

local claims, draining, fleet = require('lib.claims'), require('lib.draining'), require('lib.fleet')
local fairness, placement = require('policy.fairness'), require('policy.placement')
local shares, store, tenants = require('lib.shares'), require('lib.store'), require('lib.tenants')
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

local function holds_job_of(step, queue)
  for _, list in ipairs({ step.running, step.parked }) do
    for _, job in ipairs(list) do
      if job.queue.name == queue.name then
        return true
      end
    end
  end
end

local function preempt(step)
  for _, job in ipairs(step.running) do
    job.background, job.counter = job.queue.background, shares.counter(job.queue)
  end
  local victim, counter = fairness.weakest(step.running)
  if not victim then
    return false
  end
  local places = step.worker.parking_places - #step.parked
  local ceiling = fairness.yields_up_to(counter, tenants.load(victim.queue.tenant).weight)
  for _, contender in ipairs(claims.contenders(step, false, ceiling, step.taking and places > 0)) do
    -- A parked job trades places with the victim. The last free place is kept for a tenant who has nothing here.
    local has_place = places > 1 or victim.background or not holds_job_of(step, contender.queue)
    local job = contender.job or has_place and claims.first_of(step, contender.queue)
    if job and (job.parked and claims.may_resume(step, job) or not job.parked and not placement.runs_alone(job)) then
      park(step, victim)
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

function slots.assign(step)
  local worker, running = step.worker, step.running
  for i = #running, 1, -1 do
    if #step.parked < worker.parking_places and not isolated(step) and blocks_own_tenant(step, running[i]) then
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
