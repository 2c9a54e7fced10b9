package kubewire

import (
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
)

// Codec is gRPC's protobuf codec with a fast path for KubeMQ's generated types, which the default
// codec handles through reflection. Pass it to grpc.ForceCodecV2 or grpc.ForceServerCodecV2.
type Codec struct{}

type generatedMessage interface {
	Size() int
	MarshalTo([]byte) (int, error)
	Unmarshal([]byte) error
}

// Name returns the content subtype.
func (Codec) Name() string { return proto.Name }

// Marshal encodes v.
func (Codec) Marshal(v any) (mem.BufferSlice, error) {
	message, ok := v.(generatedMessage)
	if !ok {
		return encoding.GetCodecV2(proto.Name).Marshal(v)
	}
	size := message.Size()
	if mem.IsBelowBufferPoolingThreshold(size) {
		data := make(mem.SliceBuffer, size)
		_, err := message.MarshalTo(data)
		return mem.BufferSlice{data}, err
	}
	data := mem.DefaultBufferPool().Get(size)
	_, err := message.MarshalTo(*data)
	return mem.BufferSlice{mem.NewBuffer(data, mem.DefaultBufferPool())}, err
}

// Unmarshal decodes data into v, which must be a zero value. v keeps no reference to data.
func (Codec) Unmarshal(data mem.BufferSlice, v any) error {
	message, ok := v.(generatedMessage)
	if !ok {
		return encoding.GetCodecV2(proto.Name).Unmarshal(data, v)
	}
	contiguous := data.MaterializeToBuffer(mem.DefaultBufferPool())
	defer contiguous.Free()
	return message.Unmarshal(contiguous.ReadOnlyData())
}
