// Describes the memory layout of a struct, which mmkernels/backends/cpu.py compares with its ctypes definition.
#pragma once
#include <cstdio>
#include <tuple>

// Lists the fields of the enclosing struct.
#define MM_FIELDS(...)                                     \
  static constexpr const char* field_names = #__VA_ARGS__; \
  auto tie_fields() const { return std::tie(__VA_ARGS__); }

// Writes "field, field; size of the struct; offset size offset size", in bytes, to the `capacity` bytes of `text`.
template <class Struct>
__attribute__((cold, noinline)) void describe_layout(char* text, size_t capacity) {
  const Struct instance{};
  size_t length = std::snprintf(text, capacity, "%s; %zu;", Struct::field_names, sizeof instance);
  const auto append_field = [&](const auto& field) {
    const auto offset = reinterpret_cast<const char*>(&field) - reinterpret_cast<const char*>(&instance);
    if (length < capacity) length += std::snprintf(text + length, capacity - length, " %td %zu", offset, sizeof field);
  };
  std::apply([&](const auto&... fields) { (append_field(fields), ...); }, instance.tie_fields());
}
