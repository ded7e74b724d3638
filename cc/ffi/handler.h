// The XLA FFI handler, which every operation's custom call goes to.
#pragma once

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxNvfp4Handler);
