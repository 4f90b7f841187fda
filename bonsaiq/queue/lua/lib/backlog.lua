-- Queued jobs, and which queues may start one.

local fleet, keys, shares = require('lib.fleet'), require('lib.keys'), require('lib.shares')
local store, tenants = require('lib.store'), require('lib.tenants')
local call, own = redis.call, keys.own

local backlog = {}

-- `command` is LPUSH for the front of the job's queue, or RPUSH for its back.
function backlog.push(job, command)
  call(command, job.queue.key, job.id)
  call('SADD', keys.rq('queues'), job.queue.key)
  call('SADD', own('live', job.queue.model), job.id)
  if job.tokens > 0 then
    call('SADD', own('begun', job.queue.model), job.id)
  end
end

function backlog.remove(job)
  call('LREM', job.queue.key, 1, job.id)
  call('SREM', own('begun', job.queue.model), job.id)
  call('ZREM', own('expected', call('HGET', job.key, 'warmest') or ''), job.id)
end

-- Lists the tenant as waiting if it has a job that its limits allow to start, and unlists it if not.
function backlog.review(queue)
  if call('LLEN', queue.key) > 0 then
    local overdrawn_s = tenants.overdrawn_s(queue.tenant)
    if overdrawn_s > 0 then
      call('ZADD', own('resting'), store.now + overdrawn_s, queue.name)
    elseif tenants.slots_left(queue.tenant) > 0 then
      if shares.list(queue) then
        fleet.wake_roomiest(queue.model)
      end
      return true
    end
  end
  shares.unlist(queue)
  return false
end

return backlog
