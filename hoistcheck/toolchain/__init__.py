"""The only code that runs iree-compile, reads its flags or knows its versions."""
