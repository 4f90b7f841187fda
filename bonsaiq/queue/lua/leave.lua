-- Removes a worker at once: one that exits, or one that its supervisor saw die.

dismiss(args.worker, args.died)
return true
