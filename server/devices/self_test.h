#ifndef LOSSD_SERVER_DEVICES_SELF_TEST_H_
#define LOSSD_SERVER_DEVICES_SELF_TEST_H_

#include "server/devices/device.h"

namespace lossd::server {

// Runs the float kernels on seeded input, and fails with DEVICE_FAILED unless they give the known
// bits. It catches what a build or a machine can get wrong: fused or unfused arithmetic, flushed
// subnormals, faulty hardware. Blocks until the device is done.
Status RunSelfTest(Device& device);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_DEVICES_SELF_TEST_H_
