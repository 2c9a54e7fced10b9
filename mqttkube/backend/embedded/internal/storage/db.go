// Package storage keeps the store channels and queues of the embedded bus in one
// bbolt file, whose format docs/formats.md describes. It assigns sequences, enforces
// the size and age limits, and verifies checksums. No bbolt type is part of its API.
package storage

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/mqttkube/bridge/internal/ratelog"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/reason"
)

const (
	// maxFreeListPages is the largest number of free pages for which a commit writes the
	// free list. A longer list, as after a large backlog, would slow every commit. Close
	// always writes it, and after a crash Open rebuilds it by scanning the file.
	maxFreeListPages = 4096
	// reserveBytes is the size of the reserve file, which is truncated to commit deletes on a full disk.
	reserveBytes = 1 << 20
)

// The errors of Open and of a DB. Package embedded exports and documents all but ErrDiskFull.
var (
	ErrInUse    = errors.New("in use by another process")
	ErrDamaged  = errors.New("the data file is damaged")
	ErrVersion  = errors.New("the data file is from a newer release")
	ErrDiskFull = reason.New(reason.QuotaExceeded, "the message bus is out of disk space; try again later")
)

func newDamageError(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrDamaged, fmt.Sprintf(format, args...))
}

// Options has the fields of embedded.Options, with the defaults applied.
type Options struct {
	StoreAge               time.Duration
	StoreBytes, QueueBytes int64
	Logger                 *slog.Logger
}

// DB is an open data file. Commit and Close must not overlap each other or themselves;
// the other methods may be called concurrently. After a fault, every read and commit
// fails, so that suspect data is neither used nor overwritten.
type DB struct {
	bolt        *bolt.DB
	options     Options
	logger      *ratelog.Logger
	reservePath string          // empty in memory
	check       *integrityCheck // nil if Open checked the whole file
	fault       atomic.Pointer[error]
	// unsynced has the changes of a commit that read transactions may see before it is synced.
	unsynced atomic.Pointer[map[ChannelKey]*channelChange]

	// Only Commit and Close use these fields.
	buffers         bufferPool
	diskFull        bool
	freeListMissing bool // the last commit did not write the free list
}

func newDB(boltDB *bolt.DB, options Options) *DB {
	return &DB{bolt: boltDB, options: options, logger: ratelog.New(options.Logger, 1, time.Second)}
}

// Err returns the fault that stopped db, or nil. A full disk is not a fault.
func (db *DB) Err() error {
	if err := db.fault.Load(); err != nil {
		return *err
	}
	return nil
}

// recordFault stops db, unless it has already stopped, and returns err.
func (db *DB) recordFault(err error) error {
	if db.fault.CompareAndSwap(nil, &err) {
		db.logger.Log(slog.LevelError, "store and queues have stopped", "file", db.bolt.Path(), "error", err)
	}
	return err
}

// recoverPanic converts the panics and memory faults that a damaged file causes in bbolt to ErrDamaged.
func recoverPanic(run func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = newDamageError("%v", cause)
		}
	}()
	return run()
}

// withTransaction calls run in a transaction, which it rolls back unless run commits it, and returns tx.err.
func withTransaction(boltDB *bolt.DB, writable bool, run func(tx *transaction)) error {
	return recoverPanic(func() error {
		boltTx, err := boltDB.Begin(writable)
		if errors.Is(err, bolterrors.ErrDatabaseNotOpen) {
			return backend.ErrClosed
		} else if err != nil {
			return err
		}
		defer func() { _ = boltTx.Rollback() }() // fails only after a commit
		tx := &transaction{bolt: boltTx, chunks: boltTx.Bucket(bucketChunks)}
		run(tx)
		return tx.err
	})
}

func (db *DB) withReadTx(read func(*transaction)) error {
	if err := db.Err(); err != nil {
		return err
	}
	err := withTransaction(db.bolt, false, read)
	if errors.Is(err, ErrDamaged) {
		return db.recordFault(err)
	}
	return err
}

// withWriteTx calls write in a transaction, which it commits and syncs if write modified the file.
func (db *DB) withWriteTx(write func(*transaction) (modified bool)) error {
	if db.check != nil {
		<-db.check.writesAllowed
	}
	if err := db.Err(); err != nil {
		return err
	}
	db.bolt.NoFreelistSync = db.bolt.Stats().FreePageN > maxFreeListPages
	txID := 0 // until the commit starts
	err := withTransaction(db.bolt, true, func(tx *transaction) {
		if write(tx) && tx.err == nil {
			txID = tx.bolt.ID()
			db.freeListMissing = db.bolt.NoFreelistSync
			tx.setError(tx.bolt.Commit())
		}
	})
	switch {
	case err == nil:
		return nil
	case txID == 0:
		return db.recordFault(err)
	case isNoSpaceError(err) && !db.mayHaveCommitted(txID):
		return fmt.Errorf("%w: %w", ErrDiskFull, err)
	}
	return fmt.Errorf("%w: %w", backend.ErrOutcomeUnknown, db.recordFault(fmt.Errorf("writing the data file: %w", err)))
}

// isNoSpaceError also compares the text, because bbolt does not wrap an error from growing the file.
func isNoSpaceError(err error) bool {
	for _, cause := range [...]error{syscall.ENOSPC, syscall.EDQUOT, syscall.EFBIG} {
		if errors.Is(err, cause) || err != nil && strings.HasSuffix(err.Error(), cause.Error()) {
			return true
		}
	}
	return false
}

// mayHaveCommitted reports whether transaction txID may be in the file although its commit failed.
func (db *DB) mayHaveCommitted(txID int) bool {
	var newestID int
	err := db.withReadTx(func(tx *transaction) { newestID = tx.bolt.ID() })
	return err != nil || newestID >= txID
}

// fillReserve grows the reserve file to reserveBytes, or as far as the disk allows.
func (db *DB) fillReserve() {
	if info, err := os.Stat(db.reservePath); db.reservePath != "" && (err != nil || info.Size() < reserveBytes) {
		_ = os.WriteFile(db.reservePath, make([]byte, reserveBytes), 0o600)
	}
}

// Backup writes a copy of the file as of one commit to w.
func (db *DB) Backup(w io.Writer) error {
	return db.withReadTx(func(tx *transaction) { _, tx.err = tx.bolt.WriteTo(w) })
}

// Close closes the file. It first writes the free list, if the disk has space, so that the next Open is fast.
func (db *DB) Close() (err error) {
	defer db.logger.Flush(context.Background())
	if db.check != nil {
		_ = db.check.file.Close() // fails if the check has ended
		<-db.check.done
	}
	if db.freeListMissing && db.Err() == nil {
		db.bolt.NoFreelistSync = false
		err = withTransaction(db.bolt, true, func(tx *transaction) { tx.setError(tx.bolt.Commit()) })
	}
	if isNoSpaceError(err) {
		err = nil
	}
	return errors.Join(err, db.bolt.Close())
}
