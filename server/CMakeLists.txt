# Each folder links only to those above it here.

add_library(lossd_devices STATIC
  devices/cpu_device.cc
  devices/cpu_stream.cc
  devices/device.cc
  devices/memory_budget.cc
  devices/pools.cc
  devices/reply_buffers.cc
  devices/self_test.cc
  devices/thread_team.cc
  devices/work_queue.cc)
target_link_libraries(lossd_devices PUBLIC
  lossd_common lossd_kernels absl::any_invocable absl::function_ref Threads::Threads)

# Both define what devices/cuda_device.h declares. The second is always built, so that it is checked.
add_library(lossd_no_cuda STATIC devices/no_cuda.cc)
target_link_libraries(lossd_no_cuda PUBLIC lossd_devices)
if(LOSSD_HAS_CUDA)
  add_library(lossd_gpus STATIC
    devices/cuda/cuda_device.cc
    devices/cuda/cuda_stream.cc
    devices/cuda/direct_copier.cc
    devices/cuda/gpu.cc
    devices/cuda/staging.cc)
  target_link_libraries(lossd_gpus PUBLIC lossd_devices PRIVATE lossd_cuda_kernels)
else()
  add_library(lossd_gpus ALIAS lossd_no_cuda)
endif()

add_library(lossd_runtime STATIC
  runtime/executor.cc
  runtime/layout.cc
  runtime/phase.cc
  runtime/schedule.cc
  runtime/tensor_memory.cc
  runtime/timers.cc)
target_link_libraries(lossd_runtime PUBLIC lossd_devices)

add_library(lossd_framework STATIC
  framework/binding.cc framework/forms.cc framework/options.cc framework/program.cc)
target_link_libraries(lossd_framework PUBLIC lossd_runtime)

add_library(lossd_ops STATIC
  ops/bags.cc
  ops/batch_hard_triplet_loss.cc
  ops/binary_cross_entropy_with_logits.cc
  ops/block_sum.cc
  ops/cross_entropy.cc
  ops/elementwise_loss.cc
  ops/embedding.cc
  ops/embedding_bag.cc
  ops/embedding_bag_collection.cc
  ops/exact_projection.cc
  ops/exact_tiles.cc
  ops/head.cc
  ops/head_input.cc
  ops/head_options.cc
  ops/head_plan.cc
  ops/huber_loss.cc
  ops/initializers.cc
  ops/kept_rows.cc
  ops/kl_div.cc
  ops/l1_loss.cc
  ops/labels.cc
  ops/lengths_to_offsets.cc
  ops/linear.cc
  ops/linear_cross_entropy.cc
  ops/linear_kl_div.cc
  ops/linear_log_probs.cc
  ops/linear_topk.cc
  ops/lookup.cc
  ops/loss.cc
  ops/mse_loss.cc
  ops/nll_loss.cc
  ops/precision.cc
  ops/projection.cc
  ops/registry.cc
  ops/table.cc
  ops/triplet_margin_loss.cc)
target_link_libraries(lossd_ops PUBLIC lossd_framework)
set_property(TARGET lossd_ops PROPERTY UNITY_BUILD OFF)  # Each op has an Emit of its own.

add_library(lossd_store STATIC
  store/access.cc store/leases.cc store/memory_errors.cc store/store.cc)
target_link_libraries(lossd_store PUBLIC lossd_runtime)

add_library(lossd_training STATIC
  training/batches.cc
  training/cadence.cc
  training/gradient.cc
  training/group.cc
  training/optimizer_rules.cc
  training/optimizers.cc
  training/parking.cc
  training/round.cc
  training/trainer.cc
  training/trainer_checkpoints.cc)
target_link_libraries(lossd_training
  PUBLIC lossd_framework lossd_store
  PRIVATE absl::time spdlog::spdlog)

add_library(lossd_jobs STATIC jobs/job.cc jobs/jobs.cc)
target_link_libraries(lossd_jobs PUBLIC lossd_training PRIVATE spdlog::spdlog)

add_library(lossd_checkpoints STATIC
  checkpoints/checkpoints.cc
  checkpoints/data_dir.cc
  checkpoints/job_checkpoints.cc
  checkpoints/job_folder.cc
  checkpoints/loading.cc
  checkpoints/manifest.cc
  checkpoints/model_files.cc
  checkpoints/relocation.cc
  checkpoints/rescue.cc
  checkpoints/restoring.cc
  checkpoints/snapshot.cc)
target_link_libraries(lossd_checkpoints
  PUBLIC lossd_files lossd_jobs
  PRIVATE absl::time nlohmann_json::nlohmann_json OpenSSL::Crypto spdlog::spdlog)

add_library(lossd_engine STATIC
  engine/accumulation.cc
  engine/admission.cc
  engine/checked_call.cc
  engine/computation.cc
  engine/contents.cc
  engine/edits.cc
  engine/execution.cc
  engine/held_gradients.cc
  engine/optimizer_state.cc
  engine/placement.cc
  engine/reading.cc
  engine/residents.cc
  engine/sharding.cc
  engine/shared_tensors.cc
  engine/task.cc
  engine/tensor_checks.cc)
target_link_libraries(lossd_engine PUBLIC lossd_jobs lossd_ops)

add_library(lossd_monitor STATIC monitor/http_port.cc monitor/logs.cc monitor/metrics.cc)
target_link_libraries(lossd_monitor
  PUBLIC lossd_engine prometheus-cpp::core
  PRIVATE absl::log_globals absl::log_initialize absl::log_sink_registry nlohmann_json::nlohmann_json
    spdlog::spdlog)
# The header alone: its target would add TLS and decompression, which the port has no use for.
target_include_directories(lossd_monitor SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})

# The part of rpc that needs no connection, so that it can be fuzzed.
add_library(lossd_messages STATIC
  rpc/decode.cc
  rpc/encode.cc
  rpc/inference/infer.cc
  rpc/inference/models.cc
  rpc/inference/tensors.cc
  rpc/parse.cc
  rpc/regions.cc
  rpc/status.cc)
target_link_libraries(lossd_messages PUBLIC lossd_engine lossd_inference_proto lossd_wire)

add_library(lossd_rpc STATIC
  rpc/backend.cc
  rpc/checkpoint_service.cc
  rpc/credentials.cc
  rpc/exchanges.cc
  rpc/inference_service.cc
  rpc/job_service.cc
  rpc/lease_stream.cc
  rpc/lossd_service.cc
  rpc/peer_owner.cc
  rpc/put.cc
  rpc/region_port.cc
  rpc/request_records.cc
  rpc/server.cc
  rpc/stall_watch.cc
  rpc/tensor_streams.cc
  rpc/training_service.cc
  rpc/unary.cc
  rpc/unary_compute.cc)
target_link_libraries(lossd_rpc
  PUBLIC lossd_checkpoints lossd_monitor
  PRIVATE lossd_messages gRPC::grpc++_reflection OpenSSL::Crypto spdlog::spdlog)
set_property(TARGET lossd_messages lossd_rpc
  APPEND PROPERTY COMPILE_DEFINITIONS LOSSD_VERSION="${PROJECT_VERSION}")

add_library(lossd_machine STATIC cgroup.cc machine.cc)
target_link_libraries(lossd_machine PRIVATE absl::strings)

add_executable(lossd device_flags.cc listen_flags.cc main.cc stop_signals.cc storage_flags.cc)
target_link_libraries(lossd PRIVATE
  lossd_flags lossd_gpus lossd_machine lossd_rpc OpenSSL::Crypto spdlog::spdlog)
# The service's descriptor is only looked up by name, so the linker would drop it.
set_property(TARGET lossd PROPERTY LINK_LIBRARY_OVERRIDE_lossd_proto WHOLE_ARCHIVE)
