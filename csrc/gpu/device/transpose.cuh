// Lets a kernel that wants one layout take the other, by way of copies in scratch memory.
#pragma once

#include "core/context.h"
#include "core/view.h"

namespace causal_conv::gpu {

enum class Inner { kChannels, kTime };

// It leaves alone any view that is absent, in fp64, or already adjacent along the wanted axis.
class Transposer {
 public:
  Transposer(int rows, Inner wanted, Context& context)
      : rows_(rows), wanted_(wanted), context_(context) {}

  // Replaces `input` with a copy.
  void read(View& input, int channels, int length) { replace(input, channels, length, false); }
  // Replaces `output` with a temporary, all of which must be written before `finish`.
  void write(View& output, int channels, int length) { replace(output, channels, length, true); }
  void finish() const {
    for (int i = 0; i < outputs_; ++i) run(pending_[i]);
  }

 private:
  struct Copy {
    View from, to;
    int channels, length;
  };
  void replace(View& view, int channels, int length, bool is_output);
  void run(const Copy& copy) const;

  int rows_, outputs_ = 0;
  Inner wanted_;
  Context& context_;
  Copy pending_[3];  // A gated backward has the most outputs.
};

}  // namespace causal_conv::gpu
