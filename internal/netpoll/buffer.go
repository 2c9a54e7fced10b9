package netpoll

import (
	"bytes"
	"io"
	"math/bits"
	"sync"
)

const (
	// ReadSize is the capacity of the smallest pooled array, and so the usual limit of one read.
	ReadSize = 128 << 10
	// minPooledBytes is how many unconsumed bytes an idle socket needs to keep its pooled array.
	minPooledBytes = 4 << 10
	// idleReadSize is the capacity of the array that Fill holds while it waits for an idle peer.
	idleReadSize = 512
)

// arrayPools[i] holds arrays of ReadSize<<i bytes. The largest have 512 MiB.
var arrayPools [13]sync.Pool

// sizeClass returns the index in arrayPools of the smallest arrays that hold size bytes.
func sizeClass(size int) int { return bits.Len(uint(max(size, 1)-1) / ReadSize) }

// Buffer holds the bytes that were read but not yet consumed. Its memory grows with the bytes
// that have arrived, never with the size that a peer announces. The zero value is empty.
type Buffer struct {
	data []byte
	// pooled is the array of data, if that came from arrayPools.
	pooled *[]byte
	// messageSize is the total size of the message at the start of data, or 0 if unknown.
	messageSize int
	// lastReadLarge makes Fill use a pooled array instead of one of idleReadSize.
	lastReadLarge bool
}

// Bytes returns the unconsumed bytes. They are valid until the next call of another method.
func (b *Buffer) Bytes() []byte { return b.data }

// Consume discards the first count bytes. nextSize is the total size of the incomplete message
// that follows them, or 0 if unknown. A large array is kept only for another large message.
func (b *Buffer) Consume(count, nextSize int) {
	b.messageSize = nextSize
	switch rest := b.data[count:]; {
	case count == 0:
	case cap(b.data) > ReadSize && (len(rest) == 0 || nextSize <= cap(b.data)/4):
		b.copyToPooled(rest, len(rest))
	default:
		b.data = b.data[:copy(b.data, rest)]
	}
}

// Release discards all bytes and returns the array to its pool.
func (b *Buffer) Release() { b.replaceData(nil) }

// Fill appends the result of one blocking read. It is for connections that no loop reads.
func (b *Buffer) Fill(source io.Reader) error {
	var space []byte
	if length := len(b.data); b.lastReadLarge || length >= idleReadSize/2 {
		space = b.reserveSpace()
	} else {
		if cap(b.data) != idleReadSize {
			b.replaceData(append(make([]byte, 0, idleReadSize), b.data...))
		}
		space = b.data[length:idleReadSize]
	}
	count, err := source.Read(space)
	b.lastReadLarge = count >= idleReadSize/2
	if count > 0 {
		b.extend(count)
		return nil // the next read returns err again
	}
	return err
}

// reserveSpace returns the space after data for the next read. The space ends soon after
// a large message, because Consume has to move the bytes that follow the message.
func (b *Buffer) reserveSpace() []byte {
	length := len(b.data)
	if b.pooled == nil || length == cap(b.data) {
		b.copyToPooled(b.data, min(4*length, max(b.messageSize, length+1)))
	}
	if length > 0 && b.messageSize > max(length, ReadSize/2) {
		return b.data[length:min(cap(b.data), b.messageSize+idleReadSize)]
	}
	return b.data[length:cap(b.data)]
}

// extend adds to data the count bytes that were read into the space after it.
func (b *Buffer) extend(count int) { b.data = b.data[:len(b.data)+count] }

// shrink releases the pooled array, unless it holds at least minPooledBytes.
func (b *Buffer) shrink() {
	if len(b.data) == 0 {
		b.Release()
	} else if len(b.data) < minPooledBytes {
		b.replaceData(bytes.Clone(b.data))
	}
}

func (b *Buffer) copyToPooled(data []byte, minCapacity int) {
	class := sizeClass(minCapacity)
	array, _ := arrayPools[class].Get().(*[]byte)
	if array == nil {
		array = new(make([]byte, 0, ReadSize<<class))
	}
	b.replaceData(append(*array, data...))
	b.pooled = array
}

func (b *Buffer) replaceData(data []byte) {
	if b.pooled != nil {
		arrayPools[sizeClass(cap(*b.pooled))].Put(b.pooled)
	}
	b.data, b.pooled = data, nil
}
