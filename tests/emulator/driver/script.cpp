#include "driver/script.h"

#include <algorithm>
#include <sstream>
#include <stdexcept>

namespace pc::driver {
namespace {

SideSpec read_side(std::istream& words) {
  SideSpec side{};
  size_t count = 0;
  words >> side.is_list >> count;
  side.pieces.resize(count);
  for (Piece& piece : side.pieces) words >> piece.buffer >> piece.offset >> piece.bytes;
  return side;
}

CallSpec read_call(std::istream& words) {
  CallSpec spec{};
  int collective = 0, dtype = 0, op = 0;
  std::string protocol;
  words >> spec.rank >> collective >> dtype >> op >> spec.call.algorithm >> spec.call.max_sms >>
      spec.call.count >> spec.call.root >> spec.factor >> spec.factor_buffer >> spec.timeout_ns >>
      protocol;
  spec.input = read_side(words);
  spec.output = read_side(words);
  spec.call.collective = static_cast<Collective>(collective);
  spec.call.dtype = static_cast<DType>(dtype);
  spec.call.op = static_cast<Op>(op);
  const auto named = std::find(std::begin(kProtocolNames), std::end(kProtocolNames), protocol);
  if (named == std::end(kProtocolNames)) words.setstate(std::ios::failbit);
  spec.hints.protocol = static_cast<Protocol>(named - kProtocolNames);
  return spec;
}

void read_fusion(std::istream& words, CallSpec& spec) {
  int compression = 0, fusion = 0;
  words >> compression >> fusion >> spec.call.shape >> spec.eps;
  spec.call.compression = static_cast<Compression>(compression);
  spec.call.fusion = static_cast<Fusion>(fusion);
  spec.fused = read_side(words);
}

bool read_item(std::istream& words, Script& script) {
  std::string item;
  words >> item;
  if (item == "group") {
    Shape& shape = script.shape;
    words >> script.seed >> script.os_threads >> shape.ranks >> shape.blocks >> shape.threads >>
        shape.slot_bytes >> shape.link_bytes_per_block >> shape.chunk_bytes_hint >>
        shape.calls_before >> shape.steps_before >> shape.packet_link_bytes >>
        shape.staging_bytes >> shape.switch_reaches_heaps >> shape.has_words;
    script.hosts.resize(shape.ranks);
  } else if (item == "ring" || item == "tree" || item == "order") {
    gpu::Wiring& wiring = script.wiring;
    std::vector<int>& row = item == "order"
                                ? wiring.order
                                : (item == "ring" ? wiring.rings : wiring.trees).emplace_back();
    row.resize(script.shape.ranks);
    for (int& rank : row) words >> rank;
  } else if (item == "detour") {
    auto& [one, other] = script.detours.emplace_back();
    words >> one >> other;
  } else if (item == "buffer") {
    BufferSpec& buffer = script.buffers.emplace_back();
    words >> buffer.rank >> buffer.bytes >> buffer.misalignment >> buffer.heap_offset;
  } else if (item == "call") {
    script.calls.push_back(read_call(words));
  } else if (item == "fused" && !script.calls.empty()) {
    read_fusion(words, script.calls.back());
  } else if (item == "host") {
    size_t host = 0;
    Action action;
    words >> host >> action.verb >> action.first >> action.second;
    script.hosts.resize(larger(script.hosts.size(), host + 1));
    script.hosts[host].push_back(action);
  } else {
    return false;
  }
  return !words.fail() && words.eof();
}

}  // namespace

Script read_script(std::istream& lines) {
  Script script{};
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    if (!read_item(words, script)) throw std::runtime_error("cannot read: " + line);
  }
  return script;
}

}  // namespace pc::driver
