"""Internal: reads and checks what users give: options, arguments, messages, hostfiles and model cards."""
