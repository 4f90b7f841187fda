-- A job's hash and its log.

local keys, store = require('lib.keys'), require('lib.store')
local call, count = redis.call, store.count

local jobs = {}

-- Nil if there is no such job.
function jobs.load(id, found_in)
  local key = keys.rq('job', id)
  local f = redis.pcall('HMGET', key, 'status', 'origin', 'ended', 'worker_name', 'owner', 'parked', 'step', 'turn',
    'reach', 'tokens', 'event', 'deaths', 'prompt_tokens', 'prompt_charged', 'context', 'flexible', 'client', 'need')
  local queue = f[1] and (found_in or f[2] and keys.queue_named(f[2]))
  return queue and {
    id = id, key = key, queue = queue, status = f[1], ended = f[3], worker = f[4], execution = f[5],
    parked = f[6] == '1', step = count(f[7]), turn = count(f[8]), reach = count(f[9]), tokens = count(f[10]),
    event = count(f[11]), deaths = count(f[12]), prompt_tokens = count(f[13]), prompt_charged = count(f[14]),
    need = count(f[15] or f[18]), client = f[17],
    -- Until its first token, the context that a job would like if it can do with less.
    flexible = count(f[10]) == 0 and f[16] and count(f[16]),
  } or nil
end

function jobs.parked_in(queue)
  local parked = {}
  for _, execution in ipairs(call('ZRANGE', keys.rq('wip', queue.name), 0, -1)) do
    local job = jobs.load(string.match(execution, '^[^:]*'), queue)
    if job and job.parked then
      parked[#parked + 1] = job
    end
  end
  return parked
end

function jobs.last_event_id(job)
  return job.tokens .. '-' .. job.event
end

-- The caller stores job.tokens and job.event. Naming the previous id lets a subscriber see that it missed one.
function jobs.append(job, packed, tokens)
  local previous, log = jobs.last_event_id(job), keys.own('log', job.id)
  job.tokens, job.event = job.tokens + tokens, tokens > 0 and 1 or job.event + 1
  local id = jobs.last_event_id(job)
  redis.pcall('XADD', log, id, 'e', packed) -- fails only on a log that was tampered with
  store.publish(log, previous .. ' ' .. id .. ' ' .. packed)
end

return jobs
