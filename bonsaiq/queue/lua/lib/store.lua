-- The server's clock, and the reading of stored values.

local own = require('lib.keys').own
local call = redis.call

local store = {}

-- Every step waits while a script runs, so none ends, moves or indexes more jobs than this.
store.BATCH = 25

-- No other clock is ever read, so the machines of a fleet need not agree on the time.
local clock = call('TIME')
store.seconds, store.microseconds = tonumber(clock[1]), tonumber(clock[2])
store.now = store.seconds + store.microseconds / 1e6

-- A full Redis refuses a script only at its first write, and never refuses a DEL. A Redis that is full of prompts
-- empties only if its jobs can still run, expire and be cancelled, so all but enqueue call this before they write.
function store.write_even_if_full()
  call('DEL', own('nothing'))
end

-- Whether anybody heard. A message only makes things prompt, so a refused one must not end a script half way.
function store.publish(channel, message)
  return (tonumber(redis.pcall('PUBLISH', channel, message)) or 0) > 0
end

-- RQ's tools write job hashes too, so no field is taken on trust.
function store.count(field)
  local number = tonumber(field)
  return number and number >= 0 and number < 2 ^ 53 and math.floor(number) or 0
end

-- Up to `limit` of a sorted set's first `count` members. If there are more, the clock picks which.
function store.some_of(key, count, limit)
  local first = count > limit and store.microseconds % math.ceil(count / limit) * limit or 0
  return call('ZRANGE', key, first, math.min(first + limit, count) - 1)
end

function store.record(hash, name)
  local packed = call('HGET', own(hash), name)
  return packed and cmsgpack.unpack(packed)
end

function store.records(hash)
  local records = call('HVALS', own(hash))
  for i, packed in ipairs(records) do
    records[i] = cmsgpack.unpack(packed)
  end
  return records
end

return store
