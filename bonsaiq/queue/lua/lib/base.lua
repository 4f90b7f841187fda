-- Every script starts with the files of this folder. scripts.py defines RQ_PREFIX and OWN_PREFIX before them.
-- A script takes one msgpack map and returns one msgpack value. docs/storage.md describes the keys.

local call = redis.call
local args = cmsgpack.unpack(ARGV[1])

-- Only the server's clock is ever read, so the machines of a fleet need not agree on the time.
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

local function key_maker(prefix)
  return function(a, b, c)
    return c and prefix .. a .. ':' .. b .. ':' .. c or b and prefix .. a .. ':' .. b or prefix .. a
  end
end
local rq, own = key_maker(RQ_PREFIX), key_maker(OWN_PREFIX)

-- A full Redis refuses a script only at its first write, and never refuses a DEL. A Redis that is full of prompts
-- empties only if its jobs can still run, expire and be cancelled, so all but enqueue call this before they write.
local function write_even_if_full()
  call('DEL', own('nothing'))
end

-- The present as RQ writes dates. Redis's Lua has no calendar, so this counts 400-year eras from 1 March 0000.
local function rq_date()
  local floor = math.floor
  local days, second = floor(clock[1] / 86400) + 719468, clock[1] % 86400
  local of_era = days % 146097
  local year = floor((of_era - floor(of_era / 1460) + floor(of_era / 36524) - floor(of_era / 146096)) / 365)
  local of_year = of_era - (365 * year + floor(year / 4) - floor(year / 100))
  local from_march = floor((5 * of_year + 2) / 153)
  return string.format(
    '%04d-%02d-%02dT%02d:%02d:%02d.%06dZ',
    floor(days / 146097) * 400 + year + (from_march >= 10 and 1 or 0),
    (from_march + 2) % 12 + 1,
    of_year - floor((153 * from_march + 2) / 5) + 1,
    floor(second / 3600), floor(second / 60) % 60, second % 60, clock[2]
  )
end

-- One RQ queue per model, tenant and class. The tenants of a pool compete with each other.
local function queue_of(model, tenant, background)
  local suffix = background and ':background' or ''
  local name = model .. ':' .. tenant .. suffix
  return {
    name = name, key = RQ_PREFIX .. 'queue:' .. name, pool = model .. suffix,
    model = model, tenant = tenant, background = background,
  }
end

-- Nil for a queue of some other program.
local function queue_named(name)
  local model, tenant, suffix = string.match(name, '^([^:]+@%x+):([^: ]+)(.*)$')
  if suffix == '' or suffix == ':background' then
    return queue_of(model, tenant, suffix ~= '')
  end
end

local function load_record(hash, name)
  local packed = call('HGET', own(hash), name)
  return packed and cmsgpack.unpack(packed)
end

local function load_records(hash)
  local records = call('HVALS', own(hash))
  for i, packed in ipairs(records) do
    records[i] = cmsgpack.unpack(packed)
  end
  return records
end

local function add_to_total(model, field, amount)
  local record = amount > 0 and load_record('models', model)
  if record then
    call('HINCRBY', own('totals', record.name), field, amount)
  end
end

-- The largest context among a model's workers that still take jobs; nil if there is none.
local function ready_context(model)
  local largest
  for _, worker in ipairs(load_records('workers')) do
    if worker.model == model and not worker.draining then
      largest = math.max(largest or 0, worker.context_limit)
    end
  end
  return largest
end

-- False if the worker is not listening.
local function wake(name)
  return call('PUBLISH', rq('pubsub', name), '{"command":"claim"}') > 0
end

-- Wakes the worker with the most free slots. That one rings for the next if it leaves work behind.
local function ring(model)
  local free = own('free', model)
  for _, name in ipairs(call('ZREVRANGE', free, 0, 7)) do
    if wake(name) then
      return
    end
    call('ZREM', free, name) -- it is dead or cut off, and lists itself again if it comes back
  end
end
