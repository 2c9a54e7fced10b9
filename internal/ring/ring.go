// Package ring is a FIFO queue in a ring buffer that grows and shrinks as needed.
package ring

// minShrinkCapacity is the capacity at or below which a buffer never shrinks.
const minShrinkCapacity = 512

// Queue is a FIFO queue. The zero value is empty.
type Queue[T any] struct {
	buffer       []T // its length is a power of two
	head, length int
}

// Len returns the number of elements.
func (q *Queue[T]) Len() int { return q.length }

// At returns the element at index, where 0 is the oldest. The pointer is valid until the next Push or Pop.
func (q *Queue[T]) At(index int) *T { return &q.buffer[(q.head+index)&(len(q.buffer)-1)] }

// Push appends value.
func (q *Queue[T]) Push(value T) {
	if q.length == len(q.buffer) {
		q.resize(max(2, 2*q.length))
	}
	*q.At(q.length) = value
	q.length++
}

// Pop removes and returns the oldest element. The queue must not be empty.
func (q *Queue[T]) Pop() T {
	var zero T
	value := *q.At(0)
	*q.At(0) = zero
	q.head = (q.head + 1) & (len(q.buffer) - 1)
	q.length--
	if len(q.buffer) > minShrinkCapacity && q.length <= len(q.buffer)/8 {
		q.resize(len(q.buffer) / 4)
	}
	return value
}

func (q *Queue[T]) resize(capacity int) {
	buffer := make([]T, capacity)
	copied := copy(buffer[:q.length], q.buffer[q.head:])
	copy(buffer[copied:q.length], q.buffer)
	q.buffer, q.head = buffer, 0
}
