-- Removes a worker at once: one that exits, or one that its supervisor saw die.

write_even_if_full()
dismiss(args.worker, args.died)
return true
