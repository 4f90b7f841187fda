-- What files and batches share. Each is one hash, listed for its tenant, charged to its account, and due to go.
-- `kind` is 'file' or 'batch'. Ids sort by age.

local keys, store = require('lib.keys'), require('lib.store')
local call, own, count = redis.call, keys.own, store.count

local shelf = {}

-- What Redis itself spends on an item, and on each of a file's chunks.
local ITEM_BYTES, CHUNK_BYTES = 1024, 96

function shelf.account_of(tenant)
  return keys.queue('', tenant).account
end

local function charge(key, bytes)
  call('HINCRBY', key, 'stored', bytes)
  for _, payer in ipairs({ shelf.account_of(call('HGET', key, 'tenant')), '*' }) do
    if call('HINCRBY', own('shelf_space'), payer, bytes) <= 0 then
      call('HDEL', own('shelf_space'), payer)
    end
  end
end

-- Nil, or whose space could not take `bytes` more: 'account' or 'fleet'. One account may have half of it.
function shelf.lacks_room(tenant, bytes, space)
  local used = call('HMGET', own('shelf_space'), shelf.account_of(tenant), '*')
  return count(used[1]) + bytes > space / 2 and 'account' or count(used[2]) + bytes > space and 'fleet' or nil
end

function shelf.create(kind, id, tenant, bytes)
  if call('HSETNX', own(kind, id), 'tenant', tenant) == 1 then
    charge(own(kind, id), ITEM_BYTES + bytes)
  end
end

function shelf.add_chunk(id, tenant, data, bytes)
  local key = own('file', id)
  shelf.create('file', id, tenant, 0)
  call('HSET', key, call('HINCRBY', key, 'chunks', 1) - 1, data)
  call('HINCRBY', key, 'bytes', bytes)
  charge(key, CHUNK_BYTES + #data)
end

function shelf.remove_in(kind, id, seconds)
  call('ZADD', own('shelf_due'), store.seconds + seconds, kind .. ' ' .. id)
end

function shelf.list(kind, id, record, lifetime_s)
  local key = own(kind, id)
  call('HSET', key, 'record', record, 'created', store.seconds, 'expires', store.seconds + lifetime_s)
  call('ZADD', own('shelf', kind, call('HGET', key, 'tenant')), 0, id)
end

function shelf.is_listed(kind, id, tenant)
  return call('ZSCORE', own('shelf', kind, tenant), id) and true
end

-- A file that a batch is reading only leaves the list. It goes when the last such batch ends.
function shelf.remove(kind, id)
  local key = own(kind, id)
  local f = call('HMGET', key, 'tenant', 'stored', 'readers')
  call('ZREM', own('shelf_due'), kind .. ' ' .. id)
  if f[1] then
    call('ZREM', own('shelf', kind, f[1]), id)
    if count(f[3]) == 0 then
      charge(key, -count(f[2]))
      call('UNLINK', key)
    end
  end
end

function shelf.describe(kind, id, fields)
  local item, values = { id = id }, call('HMGET', own(kind, id), unpack(fields))
  for i, name in ipairs(fields) do
    item[name] = values[i] or nil
  end
  return item
end

-- The tenant's item `id`, or else a page of its items after `after`.
function shelf.find(kind, fields, args)
  local key, after = own('shelf', kind, args.tenant), args.after and '(' .. args.after
  local found = args.id and { shelf.is_listed(kind, args.id, args.tenant) and args.id or nil }
    or args.oldest_first and call('ZRANGEBYLEX', key, after or '-', '+', 'LIMIT', 0, args.limit)
    or call('ZREVRANGEBYLEX', key, after or '+', '-', 'LIMIT', 0, args.limit)
  for i, id in ipairs(found) do
    found[i] = shelf.describe(kind, id, fields)
  end
  return found
end

return shelf
