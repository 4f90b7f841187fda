-- Which worker has read which prefixes. This is a hint: the worker's cache may have dropped one, which costs a miss.

local placement, requests, store = require('policy.placement'), require('lib.requests'), require('lib.store')
local call, own = redis.call, require('lib.keys').own

local affinity = {}

-- affinity.py has the same number.
local HASH_BYTES = 8
-- The most that one call notes of a prompt. affinity.py has the same number.
local SLICE_BLOCKS = 256

local function block_hash(hashes, block)
  return string.sub(hashes, (block - 1) * HASH_BYTES + 1, block * HASH_BYTES)
end

-- How many leading blocks the worker has read, if that is more than `least`; else `least`.
function affinity.warm_blocks(name, hashes, least)
  local key, low, high = own('warm', name), least, math.floor(#hashes / HASH_BYTES)
  local probe = low + 1 -- most workers fail at once
  while low < high do
    if call('ZSCORE', key, block_hash(hashes, probe)) then
      low = probe
    else
      high = probe - 1
    end
    probe = math.ceil((low + high) / 2)
  end
  return low
end

function affinity.warmest_worker(model, hashes, need)
  local found, blocks = nil, 0
  for _, name in ipairs(call('ZRANGEBYSCORE', own('ready', model), need, '+inf')) do
    local own_blocks = affinity.warm_blocks(name, hashes, blocks)
    if own_blocks > blocks then
      found, blocks = name, own_blocks
    end
  end
  return found, blocks
end

-- A hash lives no longer than a result would. Later blocks expire a little sooner, so that no prefix has a hole.
-- Notes a slice of the job's blocks. Returns the last of them if more follow.
function affinity.note_warm(worker, job, after)
  local f = call('HMGET', job.key, 'prefixes', 'prefixes_at', 'result_ttl')
  -- Every slice counts from the claim, which the execution's name begins with.
  local claimed = tonumber(string.sub(job.execution, 1, -4)) / 1e6
  local hashes, expiry = requests.prefixes(job.id, f[1], f[2]), claimed + store.count(f[3])
  local key, blocks, entries = own('warm', worker.name), math.floor(#hashes / HASH_BYTES), {}
  local last = math.min(after + SLICE_BLOCKS, blocks)
  for block = after + 1, last do
    entries[#entries + 1], entries[#entries + 2] = expiry - block * 1e-6, block_hash(hashes, block)
  end
  if #entries > 0 then
    call('ZADD', key, 'GT', unpack(entries))
  end
  local pool_tokens = (worker.slots + worker.parking_places) * worker.context_limit
  call('ZREMRANGEBYRANK', key, 0, -math.ceil(pool_tokens / placement.BLOCK_TOKENS) - 1)
  return last < blocks and last
end

return affinity
