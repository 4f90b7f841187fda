-- RQ's own records, kept as RQ would keep them so that its tools work.

local keys, store = require('lib.keys'), require('lib.store')
local call, key = redis.call, keys.rq

local rq = {}

-- Redis's Lua has no calendar, so this counts 400-year eras from 1 March 0000.
function rq.date(seconds, microseconds)
  local floor = math.floor
  local days, second = floor(seconds / 86400) + 719468, seconds % 86400
  local of_era = days % 146097
  local year = floor((of_era - floor(of_era / 1460) + floor(of_era / 36524) - floor(of_era / 146096)) / 365)
  local of_year = of_era - (365 * year + floor(year / 4) - floor(year / 100))
  local from_march = floor((5 * of_year + 2) / 153)
  return string.format('%04d-%02d-%02dT%02d:%02d:%02d.%06dZ',
    floor(days / 146097) * 400 + year + (from_march >= 10 and 1 or 0), (from_march + 2) % 12 + 1,
    of_year - floor((153 * from_march + 2) / 5) + 1,
    floor(second / 3600), floor(second / 60) % 60, second % 60, microseconds)
end

local function today()
  return rq.date(store.seconds, store.microseconds)
end

function rq.is_suspended()
  return call('EXISTS', key('suspended')) == 1
end

function rq.create_job(id, queue, kind, data, ttl_s)
  local date = today()
  call('HSET', key('job', id), 'status', 'queued', 'origin', queue.name, 'data', data, 'description', kind,
    'created_at', date, 'enqueued_at', date, 'timeout', -1, 'result_ttl', ttl_s, 'failure_ttl', ttl_s)
end

function rq.start_execution(job)
  local execution = job.id .. ':' .. job.execution
  call('HSET', job.key, 'status', 'started', 'origin', job.queue.name, 'worker_name', job.worker, 'started_at', today())
  -- The score never lapses, or `rq info` would reap the job by RQ's rules.
  call('ZADD', key('wip', job.queue.name), '+inf', execution)
  call('ZADD', key('executions', job.id), '+inf', job.execution)
  call('SADD', key('worker', job.worker, 'executions'), execution)
  call('HSET', key('execution', execution), 'id', job.execution, 'job_id', job.id, 'created_at', store.now,
    'last_heartbeat', store.now, 'worker_name', job.worker)
  call('HSET', key('worker', job.worker), 'state', 'busy')
end

function rq.end_execution(job)
  local execution = job.id .. ':' .. job.execution
  call('ZREM', key('wip', job.queue.name), execution)
  call('SREM', key('worker', job.worker or '', 'executions'), execution)
  call('DEL', key('execution', execution), key('executions', job.id))
end

function rq.end_job(job, status, ttl_s)
  call('HSET', job.key, 'status', status, 'ended_at', today(), 'data', '')
  call('ZADD', key(status, job.queue.name), store.now + ttl_s, job.id)
end

function rq.unlist_ended(job)
  call('ZREM', key(job.ended, job.queue.name), job.id)
end

function rq.count_outcome(worker, succeeded)
  call('HINCRBY', key('worker', worker), succeeded and 'successful_job_count' or 'failed_job_count', 1)
end

-- `rq info` finds workers through queues, so each is listed under its model's default queue.
function rq.list_worker(worker, fields, busy)
  local home, hash = keys.queue(worker.model, 'default'), key('worker', worker.name)
  for field, value in pairs(fields) do
    call('HSET', hash, field, value)
  end
  call('SADD', key('queues'), home.key)
  call('SADD', key('workers'), hash)
  call('SADD', key('workers', home.name), hash)
  call('HSET', hash, 'last_heartbeat', today(), 'state', busy and 'busy' or rq.is_suspended() and 'suspended' or 'idle')
  call('HSETNX', hash, 'since', store.now)
  call('EXPIRE', hash, math.ceil(worker.lease_s) + 60)
end

function rq.listed_since(name)
  return tonumber(call('HGET', key('worker', name), 'since')) or store.now
end

function rq.unlist_worker(name, model)
  if model then
    call('SREM', key('workers', keys.queue(model, 'default').name), key('worker', name))
  end
  call('SREM', key('workers'), key('worker', name))
  call('DEL', key('worker', name))
end

-- Drops its registries' expired entries, then the queue if nothing is left of it or of `index`. True if it went.
function rq.prune_queue(queue, index)
  local ended = { key('finished', queue.name), key('failed', queue.name), key('canceled', queue.name) }
  for _, registry in ipairs(ended) do
    call('ZREMRANGEBYSCORE', registry, '-inf', store.now)
  end
  return call('EXISTS', queue.key, index, key('wip', queue.name), key('workers', queue.name), unpack(ended)) == 0
    and call('SREM', key('queues'), queue.key) == 1
end

return rq
