// The library's plain C interface. Each function returns false if it could not get its scratch memory.

#include "backward.h"
#include "forward.h"
#include "pairs.h"
#include "product.h"
#include "rows.h"
#include "step.h"
#include "words.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT bool scan_forward(const ForwardCall* call) {
    const Shape& shape = call->scan.shape;
    return run_tasks<Forward>(*call, divide_up(shape.length, SEGMENT_TOKENS), shape.batch * shape.heads);
}

EXPORT bool scan_backward(const BackwardCall* call) {
    const Shape& shape = call->scan.shape;
    const Index tasks = shape.batch * shape.heads;
    Allocation<Progress> progress(tasks);
    const BackwardWork work{*call, progress.data};
    return progress.data && run_tasks<Backward>(work, divide_up(shape.length, SEGMENT_TOKENS), tasks);
}

EXPORT bool scan_step(const StepCall* call) {
    return run_tasks<Step>(*call, 1, call->scan.shape.batch * call->scan.shape.heads);
}

EXPORT bool pairs_forward(const PairForwardCall* call) {
    return run_tasks<PairForward>(*call, 1, call->shape.batch * call->shape.heads);
}

EXPORT bool pairs_backward(const PairBackwardCall* call) {
    return run_tasks<PairBackward>(*call, 1, call->shape.batch * call->shape.heads);
}

EXPORT bool product(const ProductCall* call) { return run_tasks<Product>(*call, 1, Blocks(*call).count); }

EXPORT bool queries_forward(const WordCall* call) {
    return run_tasks<CarryQueries<false>>(*call, 1, call->runs * call->heads);
}

EXPORT bool queries_backward(const WordCall* call) {
    return run_tasks<CarryQueries<true>>(*call, 1, call->runs * call->heads);
}

EXPORT bool decays_forward(const WordCall* call) {
    return run_tasks<SumDecays<false>>(*call, 1, call->runs * call->heads);
}

EXPORT bool decays_backward(const WordCall* call) {
    return run_tasks<SumDecays<true>>(*call, 1, call->runs * call->heads);
}

EXPORT bool rows_forward(const RowCall* call) { return run_tasks<MixRows<false>>(*call, 1, 1); }

EXPORT bool rows_backward(const RowCall* call) { return run_tasks<MixRows<true>>(*call, 1, 1); }

EXPORT bool norm_forward(const NormCall* call) { return norm_rows(*call), true; }

EXPORT bool norm_backward(const NormCall* call) { return differentiate_norm(*call), true; }
