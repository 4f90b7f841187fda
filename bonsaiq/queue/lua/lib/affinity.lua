-- Which worker has read which prefixes. This is a hint: the worker's cache may have dropped one, which costs a miss.

local placement, store = require('policy.placement'), require('lib.store')
local call, own = redis.call, require('lib.keys').own

local affinity = {}

-- affinity.py has the same number.
local HASH_BYTES = 8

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

function affinity.warmest_worker(workers, model, hashes, need)
  local found, blocks = nil, 0
  for _, worker in ipairs(workers) do
    if worker.model == model and not worker.draining and worker.context_limit >= need then
      local own_blocks = affinity.warm_blocks(worker.name, hashes, blocks)
      if own_blocks > blocks then
        found, blocks = worker.name, own_blocks
      end
    end
  end
  return found, blocks
end

-- A hash lives no longer than a result would. Later blocks expire a little sooner, so that no prefix has a hole.
function affinity.note_warm(worker, hashes, ttl_s)
  local key, blocks = own('warm', worker.name), math.floor(#hashes / HASH_BYTES)
  for first = 1, blocks, 1000 do
    local entries = {}
    for block = first, math.min(first + 999, blocks) do
      entries[#entries + 1] = store.now + ttl_s - block * 1e-6
      entries[#entries + 1] = block_hash(hashes, block)
    end
    call('ZADD', key, 'GT', unpack(entries))
  end
  local pool_tokens = (worker.slots + worker.parking_places) * worker.context_limit
  call('ZREMRANGEBYRANK', key, 0, -math.ceil(pool_tokens / placement.BLOCK_TOKENS) - 1)
end

return affinity
