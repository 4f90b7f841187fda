-- Lists a worker and its model, or with `renew` extends the lease of one that is listed. False asks for more:
-- a renewal must become a registration, or a registration must bring the card.

local fleet, rq, store = require('lib.fleet'), require('lib.rq'), require('lib.store')
local call, own, now = redis.call, require('lib.keys').own, store.now

return function(args)
  store.write_even_if_full()
  local worker, model = args.worker, args.model
  if args.card then
    call('SET', own('card', worker.model), args.card)
  end
  local is_listed = call('HEXISTS', own('workers'), worker.name) == 1
  if call('EXISTS', own('card', worker.model)) == 0 or args.renew and not is_listed then
    return false
  end
  call('HSET', own('workers'), worker.name, cmsgpack.pack(worker))
  rq.list_worker(worker, args.rq_fields or {}, call('EXISTS', own('held', worker.name)) == 1)
  call('ZADD', own('leases'), now + worker.lease_s, worker.name)
  call('ZREMRANGEBYSCORE', own('warm', worker.name), '-inf', now)
  model.seen = now
  call('HSET', own('models'), worker.model, cmsgpack.pack(model))
  fleet.note_peers(model, rq.listed_since(worker.name))
  if worker.draining then
    call('ZREM', own('ready', worker.model), worker.name)
  else
    call('ZADD', own('ready', worker.model), worker.context_limit, worker.name)
    call('HSET', own('latest'), model.name, worker.model)
  end
  return true
end
