-- Who used what: a hash for each day, with a row for each tenant, key and model. usage.py reads it.

local fleet, keys, rq, store = require('lib.fleet'), require('lib.keys'), require('lib.rq'), require('lib.store')
local call, count = redis.call, store.count

local ledger = {}

local DAY_S, KEPT_DAYS = 86400, 400
-- Clients make up users' names, and without keys tenants' too. Past this many rows a day, those get none of their own.
local DAY_ROWS = 2000
local OTHERS = '(other)'

local function fields_of(packed)
  local is_sound, record = pcall(cmsgpack.unpack, packed)
  return is_sound and type(record) == 'table' and type(record[2]) == 'table' and record[2] or {}
end

-- How much of its prompt had been read when a job was cut short.
function ledger.prompt_read(job)
  return job.tokens > 0 and job.prompt_tokens
    or math.min(count(call('HGET', job.key, 'prompt_charged')), job.prompt_tokens)
end

local function row_in(day, job, key_id)
  local rest = ' ' .. (key_id or '') .. ' ' .. fleet.name_of(job.queue.model)
  local tenant = job.queue.tenant
  if call('HEXISTS', day, tenant .. rest) == 0 and call('HLEN', day) >= DAY_ROWS then
    tenant = key_id and job.queue.account or OTHERS
  end
  return tenant .. rest
end

-- Called once for each job, by the script that ends it. `packed` is its last event.
function ledger.record(job, status, packed)
  local f = call('HMGET', job.key, 'key_id', 'sibling', 'progress')
  local prompt, cached, completion = ledger.prompt_read(job), count(f[3] and fields_of(f[3]).cached), job.tokens
  if status == 'finished' then
    local done = fields_of(packed)
    prompt, cached, completion = count(done.prompt_tokens), count(done.cached_tokens), count(done.completion_tokens)
  end
  if f[2] == 'choice' then
    prompt, cached = 0, 0
  end

  local day = keys.own('usage', string.sub(rq.date(store.seconds, 0), 1, 10))
  local row = row_in(day, job, f[1])
  local sums = cmsgpack.unpack(call('HGET', day, row) or cmsgpack.pack({ 0, 0, 0, 0 }))
  for i, amount in ipairs({ f[2] and 0 or 1, prompt, cached, completion }) do
    sums[i] = sums[i] + amount
  end
  call('HSET', day, row, cmsgpack.pack(sums))
  call('EXPIREAT', day, (math.floor(store.seconds / DAY_S) + 1 + KEPT_DAYS) * DAY_S)
end

return ledger
