// Stands in for CUDA's header of this name, and for its keywords.
#pragma once

#include "cuda/device/vectors.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
