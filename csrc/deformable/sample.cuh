// The GPU's one copy of the sampling code, whose headers have no include guards.
#pragma once

#include "common/channels.cuh"
#include "deformable/levels.h"
//
#include "deformable/sample.h"
//
#include "deformable/corners.h"
