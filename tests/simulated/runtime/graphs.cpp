// Stream capture, and the graphs that it gives.
#include <map>

#include "streams.h"
#include "switch.h"

using namespace sim;

struct CUgraph_st {
  Context& context;
  std::vector<Node> nodes;
};

// Each captured stream has a queue, so that nodes without a path between them really overlap.
struct CUgraphExec_st {
  std::vector<Node> nodes;
  std::map<uint64_t, Queue> queues;
  Mark last_launch;
};

namespace {

bool all_nodes_lead_to(std::set<size_t> frontier, const std::vector<Node>& nodes) {
  for (size_t index = nodes.size(); index-- > 0;) {
    if (!frontier.count(index)) return false;
    frontier.insert(nodes[index].after.begin(), nodes[index].after.end());
  }
  return true;
}

void describe_capture(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                      cudaGraph_t* graph) {
  const auto stream = find_stream(handle);
  for (const auto& other : all_streams()) {
    if (stream->kind == Stream::Kind::kLegacy && other->kind == Stream::Kind::kBlocking &&
        &other->context == &stream->context && other->capture) {
      fail(cudaErrorStreamCaptureImplicit);
    }
  }
  *status = !stream->capture               ? cudaStreamCaptureStatusNone
            : stream->capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                           : cudaStreamCaptureStatusActive;
  if (*status != cudaStreamCaptureStatusActive) return;
  if (id) *id = stream->capture->id;
  if (graph) *graph = stream->capture->graph;
}

}  // namespace

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return runtime_call("cudaStreamBeginCapture", [&] {
    static uint64_t last_id = 0;
    const auto stream = find_stream(handle);
    require(stream->kind != Stream::Kind::kLegacy, "the legacy stream cannot capture",
            cudaErrorStreamCaptureUnsupported);
    require(!stream->capture, "the stream is capturing already", cudaErrorIllegalState);
    const auto graph = new CUgraph_st{stream->context, {}};
    stream->capture = std::make_shared<Capture>(
        Capture{++last_id, mode, std::this_thread::get_id(), stream.get(), graph, {}});
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  return runtime_call("cudaStreamEndCapture", [&] {
    *graph = nullptr;
    const auto stream = find_stream(handle);
    const auto capture = stream->capture;
    require(capture != nullptr, "the stream is not capturing", cudaErrorIllegalState);
    if (capture->origin != stream.get()) {
      invalidate(*capture, cudaErrorStreamCaptureUnmatched, "the capture began in another stream");
    }
    require(capture->mode == cudaStreamCaptureModeRelaxed ||
                capture->thread == std::this_thread::get_id(),
            "the capture began in another thread", cudaErrorStreamCaptureWrongThread);
    const bool joined = all_nodes_lead_to(stream->frontier, capture->nodes);
    capture->ended = true;
    for (const auto& member : all_streams()) {
      if (member->capture != capture) continue;
      member->capture.reset();
      member->frontier.clear();
    }
    std::unique_ptr<CUgraph_st> captured(capture->graph);
    captured->nodes = std::move(capture->nodes);
    if (capture->invalidated) fail(cudaErrorStreamCaptureInvalidated);
    require(joined, "a forked stream was not joined", cudaErrorStreamCaptureUnjoined);
    *graph = captured.release();
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return runtime_call("cudaStreamIsCapturing",
                      [&] { describe_capture(handle, status, nullptr, nullptr); });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* count) {
  return runtime_call("cudaStreamGetCaptureInfo", [&] {
    describe_capture(handle, status, id, graph);
    // A node's handle is its number. No simulated function takes one.
    thread_local std::vector<cudaGraphNode_t> last_nodes;
    last_nodes.clear();
    for (const size_t node : find_stream(handle)->frontier) {
      last_nodes.push_back(reinterpret_cast<cudaGraphNode_t>(node + 1));
    }
    if (dependencies) *dependencies = last_nodes.data();
    if (count) *count = last_nodes.size();
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long) {
  return runtime_call("cudaGraphInstantiate", [&] {
    *executable = new CUgraphExec_st{graph->nodes, {}, nullptr};
    for (const Node& node : graph->nodes) {
      (*executable)->queues.try_emplace(node.stream_id, graph->context);
    }
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return runtime_call("cudaGraphGetNodes", [&] {
    require(!nodes, "handles of nodes are not simulated", cudaErrorNotSupported);
    *count = graph->nodes.size();
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  return runtime_call("cudaGraphLaunch", [&] {
    const auto stream = find_stream(handle);
    if (stream->capture) {
      invalidate(*stream->capture, cudaErrorStreamCaptureUnsupported, "the stream is capturing");
    }
    update_routes();
    const Mark start = submit(*stream, a_wait(), {executable->last_launch});
    std::vector<Mark> ends;
    for (const Node& node : executable->nodes) {
      std::vector<Mark> after = {start};
      for (const size_t earlier : node.after) {
        // Within a queue the order is the queue's, which a dependent launch loosens.
        if (executable->nodes[earlier].stream_id != node.stream_id) after.push_back(ends[earlier]);
      }
      ends.push_back(executable->queues.at(node.stream_id).push(node.work, std::move(after)));
    }
    executable->last_launch = submit(*stream, {}, std::move(ends));
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return runtime_call("cudaGraphDestroy", [&] { delete graph; });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return runtime_call("cudaGraphExecDestroy", [&] { delete executable; });
}
