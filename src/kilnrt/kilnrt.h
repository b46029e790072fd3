// The C++ API. Unlike the C API of capi/kilnrt.h, it may change from one version to the next.
#pragma once

#include "kilnrt/base/error.h"
#include "kilnrt/convert/registry.h"
#include "kilnrt/network/builder.h"
#include "kilnrt/program/read.h"
#include "kilnrt/runtime/describe.h"
#include "kilnrt/runtime/engine.h"
#include "kilnrt/runtime/file.h"
