-- Queued jobs, and which queues may start one.
-- RQ's lists give the order. Beside them, indexes by the context that a job needs let every scan be short and still
-- find a job that fits, however many do not.

local fleet, keys, shares = require('lib.fleet'), require('lib.keys'), require('lib.shares')
local store, tenants, unread = require('lib.store'), require('lib.tenants'), require('lib.unread')
local call, own = redis.call, keys.own

local backlog = {}

-- A job that fits keeps its turn behind this many that do not. Past them the smallest goes first.
local WINDOW = 1000

function backlog.index(job)
  local model = job.queue.model
  call('ZADD', own('needs', job.queue.name), job.need, job.id)
  call('ZADD', own(job.tokens > 0 and 'resumable' or 'unstarted', model), job.need, job.id)
  if job.flexible and job.need > job.prompt_tokens + 1 then
    call('ZADD', own('flexible', model), job.need, job.id)
  end
  if job.client and job.tokens == 0 then
    call('SADD', own('awaited', model), job.id)
  end
end

function backlog.unindex(queue, id)
  call('ZREM', own('needs', queue.name), id)
  for _, index in ipairs({ 'resumable', 'unstarted', 'flexible' }) do
    call('ZREM', own(index, queue.model), id)
  end
  call('SREM', own('awaited', queue.model), id)
end

-- `command` is LPUSH for the front of the job's queue, or RPUSH for its back.
function backlog.push(job, command)
  call(command, job.queue.key, job.id)
  call('SADD', keys.rq('queues'), job.queue.key)
  call('SADD', own('live', job.queue.model), job.id)
  unread.set(job.queue.model, job.id, job.prompt_tokens)
  backlog.index(job)
end

function backlog.remove(job)
  local key = job.queue.key
  call('LREM', key, call('LINDEX', key, -1) == job.id and -1 or 1, job.id)
  backlog.unindex(job.queue, job.id)
  call('ZREM', own('expected', call('HGET', job.key, 'warmest') or ''), job.id)
end

-- Of a stretch of the list, the ids whose need is at most `context`. One that is not indexed may need anything.
local function fitting_in(queue, first, last, context)
  local ids, found = call('LRANGE', queue.key, first, last), {}
  for i, need in ipairs(#ids > 0 and call('ZMSCORE', own('needs', queue.name), unpack(ids)) or {}) do
    found[#found + 1] = (tonumber(need) or -1) <= context and ids[i] or nil
  end
  return found
end

-- The least context that a job of the queue may need; nil if it is empty.
function backlog.least_need(queue)
  local length, needs = call('LLEN', queue.key), own('needs', queue.name)
  if length > 0 then
    return call('ZCARD', needs) < length and 0 or tonumber(call('ZRANGE', needs, 0, 0, 'WITHSCORES')[2])
  end
end

function backlog.count_fitting(queue, context)
  return math.min(call('LLEN', queue.key), call('ZCOUNT', own('needs', queue.name), '-inf', context))
end

-- Up to `limit` of the oldest jobs that fit.
function backlog.oldest(queue, context, limit)
  local ids = fitting_in(queue, 0, limit - 1, context)
  ids = #ids > 0 and ids or fitting_in(queue, limit, WINDOW - 1, context)
  ids = #ids > 0 and ids or call('ZRANGEBYSCORE', own('needs', queue.name), '-inf', context, 'LIMIT', 0, limit)
  return { unpack(ids, 1, math.min(#ids, limit)) }
end

-- Jobs that fit, newest first.
function backlog.newest(queue, context)
  local ids, reversed = fitting_in(queue, -WINDOW, -1, context), {}
  for i = #ids, 1, -1 do
    reversed[#reversed + 1] = ids[i]
  end
  return #ids > 0 and reversed or call('ZRANGEBYSCORE', own('needs', queue.name), '-inf', context, 'LIMIT', 0, WINDOW)
end

-- RQ's tools push and remove jobs behind our back. Gives some ids that the index lacks, and some that may have left.
function backlog.out_of_step(queue)
  local listed, indexed = call('LLEN', queue.key), call('ZCARD', own('needs', queue.name))
  if listed > indexed then
    local first = store.microseconds % math.ceil(listed / WINDOW) * WINDOW
    return fitting_in(queue, first, first + WINDOW - 1, -1), {}
  end
  return {}, indexed > listed and store.some_of(own('needs', queue.name), indexed, store.BATCH) or {}
end

-- Lists the tenant as waiting if it has a job that its limits allow to start and that fits a worker, and unlists it if
-- not. Returns the least need of a queue that is listed.
function backlog.review(queue)
  local least = backlog.least_need(queue)
  local overdrawn_s = least and tenants.overdrawn_s(queue.tenant) or 0
  if overdrawn_s > 0 then
    call('ZADD', own('resting'), store.now + overdrawn_s, queue.name)
  end
  if not least or overdrawn_s > 0 or tenants.slots_left(queue.tenant) <= 0 then
    call('ZREM', own('least', queue.pool), queue.tenant)
  else
    call('ZADD', own('least', queue.pool), least, queue.tenant)
    if least <= (fleet.ready_context(queue.model) or math.huge) then
      if shares.list(queue) then
        fleet.wake_roomiest(queue.model)
      end
      return least
    end
  end
  shares.unlist(queue)
end

-- Whether the tenant has a job that may start and fits, as of its last review.
function backlog.has_fitting(queue, context)
  return (tonumber(call('ZSCORE', own('least', queue.pool), queue.tenant)) or 0) <= context
end

-- Up to `limit` such tenants, other ones at each call if there are more. None if there are only `known`.
function backlog.some_fitting(pool, context, limit, known)
  local count = call('ZCOUNT', own('least', pool), '-inf', context)
  return count > known and store.some_of(own('least', pool), count, limit) or {}
end

return backlog
