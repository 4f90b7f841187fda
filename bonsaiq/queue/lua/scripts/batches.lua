-- Batches. One API process at a time holds an open batch, and only that one may move it on. `action` names the
-- function.

local shelf, store, transitions = require('lib.shelf'), require('lib.store'), require('lib.transitions')
local call, own, count = redis.call, require('lib.keys').own, store.count

local FIELDS = { 'tenant', 'record', 'created', 'expires', 'state', 'revision', 'cancelling' }
local OPEN = own('open_batches')

local actions = {}

local function is_open(id)
  return call('ZSCORE', OPEN, id) and true
end

-- Why the batch has to end now, if it has.
local function stop_of(id)
  local f = call('HMGET', own('batch', id), 'cancelling', 'expires')
  return f[1] and 'cancelled' or store.seconds >= count(f[2]) and 'expired' or nil
end

local function refusal(args)
  local open, account, of_account = call('ZRANGE', OPEN, 0, -1), shelf.account_of(args.tenant), 0
  for _, id in ipairs(open) do
    of_account = of_account + (shelf.account_of(call('HGET', own('batch', id), 'tenant') or '') == account and 1 or 0)
  end
  return not shelf.is_listed('file', args.input, args.tenant) and 'input'
    or (#open >= args.max_open or of_account >= args.max_open_of_account) and 'open'
    or shelf.lacks_room(args.tenant, #args.record, args.space)
end

function actions.create(args)
  local key = own('batch', args.id)
  if call('EXISTS', key) == 0 then
    local refused = refusal(args)
    if refused then
      return { refused = refused }
    end
    shelf.create('batch', args.id, args.tenant, #args.record)
    shelf.list('batch', args.id, args.record, args.window_s)
    call('HSET', key, 'state', args.state, 'revision', 0, 'input', args.input, 'key_id', args.key_id)
    call('HINCRBY', own('file', args.input), 'readers', 1)
    call('ZADD', OPEN, 0, args.id)
  end
  return shelf.describe('batch', args.id, FIELDS)
end

function actions.find(args)
  return shelf.find('batch', FIELDS, args)
end

function actions.cancel(args)
  store.write_even_if_full()
  if shelf.is_listed('batch', args.id, args.tenant) and is_open(args.id) then
    call('HSETNX', own('batch', args.id), 'cancelling', store.seconds)
  end
  return actions.find(args)
end

function actions.open()
  local open = call('ZRANGE', OPEN, 0, -1)
  for i, id in ipairs(open) do
    local f = call('HMGET', own('batch', id), 'tenant', 'key_id', 'held_until')
    open[i] = { id = id, tenant = f[1], key_id = f[2], stop = stop_of(id), is_held = count(f[3]) > store.seconds }
  end
  return open
end

-- Takes or renews the lease, and with a `lease_s` of 0 gives it up. False if the batch is another's, or has ended.
function actions.hold(args)
  store.write_even_if_full()
  local key = own('batch', args.id)
  local f = call('HMGET', key, 'holder', 'held_until', 'tenant')
  if not is_open(args.id) or f[1] ~= args.holder and count(f[2]) > store.seconds then
    return false
  end
  call('HSET', key, 'holder', args.holder, 'held_until', store.seconds + args.lease_s)
  local batch = shelf.describe('batch', args.id, FIELDS)
  batch.stop, batch.lacking = stop_of(args.id), shelf.lacks_room(f[3], 0, args.space)
  return batch
end

local function close(args, tenant)
  local input = call('HGET', own('batch', args.id), 'input')
  for _, output in ipairs(args.outputs) do
    shelf.list('file', output.id, output.record, output.lifetime_s)
    shelf.remove_in('file', output.id, output.lifetime_s)
  end
  call('HINCRBY', own('file', input), 'readers', -1)
  if not shelf.is_listed('file', input, tenant) then
    shelf.remove('file', input)
  end
  call('ZREM', OPEN, args.id)
  shelf.remove_in('batch', args.id, args.kept_s)
end

-- Results, the batch's place in its input and the erasing of those lines' jobs are one change, so each line has
-- exactly one result. False if the holder is behind: it has lost the batch, or does not know that it was cancelled.
function actions.commit(args)
  store.write_even_if_full()
  local key = own('batch', args.id)
  local f = call('HMGET', key, 'holder', 'revision', 'tenant', 'cancelling')
  if f[1] ~= args.holder or count(f[2]) ~= args.revision - 1 or f[4] and not args.stopping then
    return f[1] == args.holder and count(f[2]) == args.revision
  end
  call('HSET', key, 'state', args.state, 'revision', args.revision)
  for _, chunk in ipairs(args.chunks) do
    shelf.add_chunk(chunk.file, f[3], chunk.data, chunk.bytes)
  end
  for _, id in ipairs(args.jobs) do
    local job = transitions.tenants_job(f[3], id)
    if job then
      if not job.ended then
        transitions.fail(job, 'canceled', 'Its line of the batch has failed.')
      end
      transitions.erase(job)
      transitions.forget(f[3], id)
    end
  end
  if args.outputs then
    close(args, f[3])
  end
  return true
end

return function(args)
  return actions[args.action](args)
end
