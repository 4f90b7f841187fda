-- Lists a model that a supervisor can load, with or without a worker. False asks for its card.

local own, store = require('lib.keys').own, require('lib.store')
local call = redis.call

return function(args)
  store.write_even_if_full()
  local model = args.model
  if args.card then
    call('SET', own('card', model.fingerprint), args.card)
  elseif call('EXISTS', own('card', model.fingerprint)) == 0 then
    return false
  end
  model.seen = store.now
  call('HSET', own('models'), model.fingerprint, cmsgpack.pack(model))
  call('HSET', own('latest'), model.name, model.fingerprint)
  call('SET', own('offer', model.fingerprint), args.state, 'EX', args.ttl_s)
  return true
end
