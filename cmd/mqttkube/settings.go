package main

import (
	"log/slog"
	"os"
	"time"

	"github.com/mqttkube/bridge/mqttkube"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

type adminSettings struct {
	HTTPPort port   `name:"http-port" env:"MQTTKUBE_HTTP_PORT" default:"8080" help:"HTTP port for metrics, health checks and the list of connections."`
	HTTPBind string `name:"http-bind" env:"MQTTKUBE_HTTP_BIND" type:"host" default:"127.0.0.1" help:"Bind address of the HTTP port, which exposes client ids without authentication."`
}

type mappingSettings struct {
	DefaultPattern string `env:"CONNECTORSMQTT_DEFAULT_PATTERN" type:"choice" default:"events" placeholder:"events|store|none" help:"Pattern of a topic that has no pattern prefix. The default is events."`
	ExactTopics    bool   `env:"MQTTKUBE_EXACT_TOPICS" type:"boolean" help:"Escape dots and empty topic levels, so that topics match as on any MQTT broker."`
}

func (s mappingSettings) newTopicMapper() topic.Mapper {
	patterns := map[string]topic.Pattern{"events": topic.Events, "store": topic.Store, "none": topic.None}
	return topic.Mapper{Default: patterns[s.DefaultPattern], Exact: s.ExactTopics}
}

type gatewaySettings struct {
	Mapping                mappingSettings `embed:"" group:"Patterns"`
	QueueAckTimeoutSeconds int             `group:"Patterns" env:"CONNECTORSMQTT_QUEUE_ACK_TIMEOUT_SECONDS" type:"integer" default:"30" max:"31536000" help:"Timeout for a consumer to acknowledge a queue message."`
	RPCTimeoutSeconds      int             `group:"Patterns" name:"rpc-timeout-seconds" env:"CONNECTORSMQTT_RPC_TIMEOUT_SECONDS" type:"integer" default:"30" max:"86400" help:"Timeout for the response to a command or query."`
	PresenceChannel        string          `group:"Patterns" env:"MQTTKUBE_PRESENCE_CHANNEL" type:"text" placeholder:"CHANNEL" help:"Events channel that receives a JSON message for each connect and disconnect."`
	AckRefused             bool            `group:"Patterns" env:"MQTTKUBE_ACK_REFUSED" type:"boolean" help:"Acknowledge and drop an MQTT 3.1.1 publish that is permanently refused, as KubeMQ does."`

	RPCMaxPending           int `group:"Limits" name:"rpc-max-pending" env:"CONNECTORSMQTT_RPC_MAX_PENDING" type:"integer" default:"1024" help:"Maximum number of pending commands and queries, over all clients."`
	MaxClients              int `group:"Limits" env:"CONNECTORSMQTT_CAPABILITIES_MAX_CLIENTS" type:"integer" default:"0" min:"0" help:"Maximum number of connected clients; 0 means no limit."`
	ReceiveMaximum          int `group:"Limits" env:"CONNECTORSMQTT_CAPABILITIES_RECEIVE_MAXIMUM" type:"integer" default:"1024" max:"65535" help:"Maximum number of unacknowledged publishes from one client."`
	MaxInflight             int `group:"Limits" env:"CONNECTORSMQTT_CAPABILITIES_MAX_INFLIGHT" type:"integer" default:"8192" max:"65535" help:"Maximum number of unacknowledged deliveries to one client."`
	MaxSessionExpirySeconds int `group:"Limits" env:"CONNECTORSMQTT_CAPABILITIES_MAX_SESSION_EXPIRY_SECONDS" type:"integer" default:"3600" max:"4294967295" help:"Maximum time that a session is kept after its connection closes."`
	MaxMessageExpirySeconds int `group:"Limits" env:"CONNECTORSMQTT_CAPABILITIES_MAX_MESSAGE_EXPIRY_SECONDS" type:"integer" default:"86400" max:"4294967295" help:"Maximum Message Expiry Interval that a client may set."`
	MaxOfflineSessions      int `group:"Limits" env:"MQTTKUBE_MAX_OFFLINE_SESSIONS" type:"integer" default:"100000" help:"Maximum number of sessions without a connection."`
	MaxSubscriptions        int `group:"Limits" env:"MQTTKUBE_MAX_SUBSCRIPTIONS" type:"integer" default:"10000" help:"Maximum number of subscriptions per session."`
	MaxSessionBytes         int `group:"Limits" env:"MQTTKUBE_MAX_SESSION_BYTES" type:"integer" default:"67108864" help:"Maximum size of the messages buffered for one session."`
	MaxTotalBytes           int `group:"Limits" env:"MQTTKUBE_MAX_TOTAL_BYTES" type:"integer" default:"268435456" help:"Maximum size of the messages buffered for all sessions."`
	MaxRetainedMessages     int `group:"Limits" env:"MQTTKUBE_MAX_RETAINED_MESSAGES" type:"integer" default:"1000000" help:"Maximum number of retained messages."`
	MaxRetainedBytes        int `group:"Limits" env:"MQTTKUBE_MAX_RETAINED_BYTES" type:"integer" default:"268435456" help:"Maximum size of all retained messages."`
	MaxCachedRoutes         int `group:"Limits" env:"MQTTKUBE_MAX_CACHED_ROUTES" type:"integer" default:"16384" max:"16777216" help:"Capacity of the cache of topic-to-channel mappings."`
}

func (s gatewaySettings) buildOptions(logger *slog.Logger) mqttkube.Options {
	return mqttkube.Options{
		Mapper: s.Mapping.newTopicMapper(), Logger: logger, PresenceChannel: s.PresenceChannel, AckRefused: s.AckRefused,
		QueueAckTimeout: secondsToDuration(s.QueueAckTimeoutSeconds), RequestTimeout: secondsToDuration(s.RPCTimeoutSeconds),
		Limits: mqttkube.Limits{
			Clients: s.MaxClients, OfflineSessions: s.MaxOfflineSessions, Subscriptions: s.MaxSubscriptions,
			ReceiveMaximum: s.ReceiveMaximum, Inflight: s.MaxInflight, PendingRequests: s.RPCMaxPending,
			SessionBytes: s.MaxSessionBytes, TotalBytes: s.MaxTotalBytes, CachedRoutes: s.MaxCachedRoutes,
			RetainedMessages: s.MaxRetainedMessages, RetainedBytes: s.MaxRetainedBytes,
			SessionExpiry: secondsToDuration(s.MaxSessionExpirySeconds), MessageExpiry: secondsToDuration(s.MaxMessageExpirySeconds),
		},
	}
}

type logSettings struct {
	LogFormat string `env:"MQTTKUBE_LOG_FORMAT" type:"choice" default:"text" placeholder:"text|json" help:"Format of the log on standard error. The default is text."`
	LogLevel  string `env:"MQTTKUBE_LOG_LEVEL" type:"choice" default:"info" placeholder:"debug|info|warn|error" help:"Minimum log level. The default is info."`
}

func (s logSettings) newLogger() *slog.Logger {
	var level slog.Level
	_ = level.UnmarshalText([]byte(s.LogLevel)) // the flag accepts only slog's level names
	options := &slog.HandlerOptions{Level: level}
	if s.LogFormat == "json" {
		return slog.New(slog.NewJSONHandler(os.Stderr, options))
	}
	return slog.New(slog.NewTextHandler(os.Stderr, options))
}

func secondsToDuration(seconds int) time.Duration { return time.Duration(seconds) * time.Second }
