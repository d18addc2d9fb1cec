#include "server/ops/registry.h"

#include "common/text.h"

namespace lossd::server {

const std::vector<Op>& AllOps() {
  static const auto* const kOps = new std::vector<Op>{
      CrossEntropyOp(),
      NllLossOp(),
      KlDivOp(),
      BinaryCrossEntropyWithLogitsOp(),
      MseLossOp(),
      L1LossOp(),
      HuberLossOp(),
      TripletMarginLossOp(),
      BatchHardTripletLossOp(),
      EmbeddingOp(),
      EmbeddingBagOp(),
      EmbeddingBagCollectionOp(),
      LengthsToOffsetsOp(),
      LinearOp(),
      LinearCrossEntropyOp(),
      LinearLogProbsOp(),
      LinearKlDivOp(),
      LinearTopkOp(),
  };
  return *kOps;
}

Result<const Op*> FindOp(std::string_view name) {
  if (const Op* op = FindNamed(AllOps(), name)) return op;
  const std::vector<std::string> names = NamesIn(AllOps());
  return Violation{.reason = reason::kUnknownOp,
                   .arguments = {"op"},
                   .message = "there is no op " + Quote(name) + ".",
                   .expected = JoinWords(names, "or"),
                   .actual = Clip(name),
                   .fix = SuggestName(name, names)};
}

}  // namespace lossd::server
